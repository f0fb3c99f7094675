"""The previous version of a model, and the removal of weights that no version references."""

import filecmp
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cl_prompts.storage.metadata import METADATA_FILE, WEIGHTS_PATTERN, parse_metadata
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import STAGING_PREFIX, compute_sha256, sync_directory, write_bytes

PREVIOUS = "previous"
_OWNERSHIP_MARKER = ".clprompts-previous"  # distinguishes a managed previous/ from a user's
_UPDATE_MARKER = ".clprompts-updating"  # has the SHA-256 of model.json when the update began


def validate_writable(model_directory: Path) -> None:
    """Raise `UserError` unless an update may replace `model_directory` and its previous/."""
    resolved = model_directory.resolve()
    if resolved.name == PREVIOUS and (resolved / _OWNERSHIP_MARKER).exists():
        raise UserError(
            f"{model_directory} is a previous version, which the next update of {resolved.parent} "
            "overwrites. Copy it to another directory and update the copy."
        )
    previous = model_directory / PREVIOUS
    if previous.is_symlink() or (previous.exists() and not _is_managed(previous)):
        raise UserError(
            f"{previous} was not written by clprompts, which keeps the model's previous version "
            "at that path. Nothing was written. Rename it."
        )


@contextmanager
def mark_update(model_directory: Path) -> Iterator[None]:
    """Leave a marker if the process is killed or interrupted in this context. Needs the lock."""
    marker, metadata_path = model_directory / _UPDATE_MARKER, model_directory / METADATA_FILE
    try:
        if metadata_path.is_file():
            marker.write_bytes(compute_sha256(metadata_path).encode())
        yield
    except Exception:
        marker.unlink(missing_ok=True)
        raise
    marker.unlink(missing_ok=True)


def clear_interrupted_update(model_directory: Path) -> bool:
    """Return whether the last update stopped before its commit, and delete its marker."""
    marker, metadata_path = model_directory / _UPDATE_MARKER, model_directory / METADATA_FILE
    if not (marker.is_file() and metadata_path.is_file()):
        return False
    is_unchanged = marker.read_bytes() == compute_sha256(metadata_path).encode()
    marker.unlink()
    return is_unchanged


def write_previous(model_directory: Path, weights_name: str) -> None:
    """Copy the current model, whose weights file is `weights_name`, to previous/.

    All data is written before the first rename, and model.json is renamed last, so previous/ never
    holds a partial model.
    """
    previous = model_directory / PREVIOUS
    with TemporaryDirectory(dir=model_directory, prefix=STAGING_PREFIX) as staging_directory:
        staged = Path(staging_directory, PREVIOUS)
        staged.mkdir()
        write_bytes(staged / _OWNERSHIP_MARKER, b"")
        for name in (weights_name, METADATA_FILE):
            write_bytes(staged / name, (model_directory / name).read_bytes())
        if previous.exists():
            for name in (_OWNERSHIP_MARKER, weights_name, METADATA_FILE):
                (staged / name).replace(previous / name)
                sync_directory(previous)
        else:
            sync_directory(staged)
            staged.replace(previous)


def copy_previous(model_directory: Path, weights_name: str) -> None:
    """Copy previous/, whose weights file is `weights_name`, over the current model.

    All data is written before the first rename, and model.json is renamed last.
    """
    with TemporaryDirectory(dir=model_directory, prefix=STAGING_PREFIX) as staging_directory:
        staged_paths = [Path(staging_directory, name) for name in (weights_name, METADATA_FILE)]
        for path in staged_paths:
            write_bytes(path, (model_directory / PREVIOUS / path.name).read_bytes())
        for path in staged_paths:
            path.replace(model_directory / path.name)
            sync_directory(model_directory)


def delete_previous(model_directory: Path) -> None:
    """Delete previous/ atomically, if it exists. The caller must hold the write lock."""
    if (previous := model_directory / PREVIOUS).exists():
        with TemporaryDirectory(dir=model_directory, prefix=STAGING_PREFIX) as staging_directory:
            previous.replace(Path(staging_directory, PREVIOUS))
        sync_directory(model_directory)


def find_unreferenced_weights(model_directory: Path) -> list[Path]:
    """Return the weights files that clprompts wrote and that neither version references.

    Beside the current model, a file qualifies only if its name has its SHA-256 prefix, or if
    previous/ has an identical copy.
    """
    previous = model_directory / PREVIOUS
    paths = [
        path
        for path, hash_prefix in _list_unreferenced(model_directory).items()
        if (hash_prefix and compute_sha256(path).startswith(hash_prefix))
        or ((copy := previous / path.name).is_file() and filecmp.cmp(path, copy, shallow=False))
    ]
    return paths + list(_list_unreferenced(previous))


def get_run_directory(model_directory: Path) -> Path:
    """Return the parent of `model_directory`, or of the model whose previous version that is."""
    resolved = model_directory.resolve()
    return resolved.parent.parent if resolved.name == PREVIOUS else resolved.parent


def format_recovery_hint(model_directory: Path) -> str:
    """Return a sentence on how to restore the previous version, or "" if there is none."""
    previous = model_directory / PREVIOUS
    if not ((previous / METADATA_FILE).is_file() and _is_managed(previous)):
        return ""
    command = shlex.join(["clprompts", "undo", str(model_directory)])
    return f" To restore the previous version, run: {command}"


def _is_managed(previous: Path) -> bool:
    return previous.is_dir() and (
        (previous / _OWNERSHIP_MARKER).exists() or not any(previous.iterdir())
    )


def _list_unreferenced(directory: Path) -> dict[Path, str | None]:
    """Map each weights file that model.json does not name to the hash prefix in its name."""
    try:
        referenced_name = parse_metadata(directory / METADATA_FILE, get_run_directory(directory))[
            0
        ].weights
    except (FileNotFoundError, UserError):  # the references are unknown
        return {}
    return {
        path: match[1]
        for path in directory.iterdir()
        if (match := re.match(WEIGHTS_PATTERN, path.name))
        and path.name != referenced_name
        and path.is_file()
        and not path.is_symlink()
    }
