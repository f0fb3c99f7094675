"""A trained model on disk: JSON and safetensors, with no pickle, image or frozen weight."""

import hashlib
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from torch import Tensor

from cl_prompts.backbones import BackboneSpec
from cl_prompts.model import PromptedClassifier
from cl_prompts.registry import find_method, resolve_class
from cl_prompts.settings import RUNTIME_SETTINGS, Settings
from cl_prompts.settings.types import is_python_file
from cl_prompts.storage import versions
from cl_prompts.storage.metadata import (
    METADATA_FILE,
    WEIGHTS_PATTERN,
    ModelMetadata,
    parse_metadata,
)
from cl_prompts.storage.metadata import WEIGHTS_FILE as WEIGHTS_FILE
from cl_prompts.utils.console import print_status
from cl_prompts.utils.devices import DTYPES
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import (
    FORMAT_VERSION,
    clear_staging,
    sync_directory,
    write_atomically,
    write_bytes,
    write_json,
)

_IMAGES = "learned_images"
_FIXED_FIELDS = "fixed_fields"  # the only header metadata key: safetensors orders several randomly
_COPIED_SETTINGS = (
    *("method", "head", "ridge_features", "cosine_scale", "test_crop", "squash", "interpolation"),
)

LearnedImages = frozenset[tuple[int, int]]  # (digest, label) pairs


@dataclass(frozen=True)
class StoredModel:
    """The verified contents of a model directory."""

    metadata: ModelMetadata
    tensors: Mapping[str, Tensor]
    images: LearnedImages
    revision: str  # a hash of the metadata and the weights


def validate_savable(model: PromptedClassifier, settings: Settings) -> None:
    """Raise `UserError`, before training, if `model` could not be rebuilt from `settings`."""
    declared_class = resolve_class(find_method(settings.method, settings.method_sha256).prompts)
    if type(model.prompts) is not declared_class:
        raise UserError(
            f"The strategy builds {type(model.prompts).__name__}, "
            f"but its method names {declared_class.__name__} as its prompts."
        )
    try:
        json.dumps(model.prompts.options)
    except TypeError as error:
        raise UserError(
            f"The options of {declared_class.__name__} cannot be saved: {error}."
        ) from error


def build_metadata(model: PromptedClassifier, strategy: str, settings: Settings) -> ModelMetadata:
    """Return the model.json of `model`, which the recipe `strategy` trained with `settings`."""
    precision: Any = next(name for name, dtype in DTYPES.items() if dtype == model.tower.dtype)
    values = settings.model_dump(mode="json")
    # A user's file is stored by name only, as its path is private and `load` never follows it.
    values |= {k: Path(values[k]).name for k in ("method", "head") if is_python_file(values[k])}
    return ModelMetadata(
        format_version=FORMAT_VERSION,
        prompts=model.prompts.options,
        backbone=model.tower.origin,
        precision=precision,
        class_names=model.class_names,
        strategy=strategy,
        settings=remove_runtime_settings(values),
        **model.get_task_history(),
        **{key: values[key] for key in _COPIED_SETTINGS},
    )


def remove_runtime_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without the runtime settings and the method, backbone and source hashes."""
    excluded = RUNTIME_SETTINGS | {"method", "method_sha256", "head_sha256", "backbone"}
    return {key: settings[key] for key in settings if key not in excluded}


def create_model(
    directory: Path,
    metadata: ModelMetadata,
    model: PromptedClassifier,
    images: Iterable[tuple[int, int]] = (),
) -> None:
    """Write `model`, its `metadata` and its learned `images` to the new `directory` atomically."""
    weights = _serialize_weights(metadata, model, images)
    digest = hashlib.sha256(weights).hexdigest()
    metadata = metadata.model_copy(update={"weights": WEIGHTS_FILE, "weights_file_sha256": digest})
    with write_atomically(directory) as staged:
        staged.mkdir()
        write_json(staged / METADATA_FILE, metadata.model_dump())
        write_bytes(staged / WEIGHTS_FILE, weights)


def replace_model(
    directory: Path, metadata: ModelMetadata, model: PromptedClassifier, images: LearnedImages
) -> str:
    """Write `model`, `metadata` and the learned `images` to `directory`, and return the revision.

    The caller must hold `lock_directory`. The replaced model is kept in previous/. The weights get
    a new file name, so renaming model.json commits the update. Any write error, such as a full
    disk, occurs before either version changes.
    """
    weights = _serialize_weights(metadata, model, images)
    hasher = hashlib.sha256(weights)
    digest = hasher.hexdigest()
    name = f"weights-{digest[:12]}.safetensors"
    metadata = metadata.model_copy(update={"weights": name, "weights_file_sha256": digest})
    current = _read_metadata(directory)[0] if has_model(directory) else None
    if current is not None and _is_same_model(current, metadata):
        return _compute_revision(current, hasher)  # previous/ must not become a duplicate
    with write_atomically(directory / METADATA_FILE) as staged_metadata:
        write_json(staged_metadata, metadata.model_dump())
        with write_atomically(directory / name) as staged_weights:
            write_bytes(staged_weights, weights)
            if current is not None:
                versions.write_previous(directory, current.weights)
        sync_directory(directory)
    sync_directory(directory)
    _remove_unreferenced_weights(directory)
    return _compute_revision(metadata, hasher)


def restore_previous(directory: Path) -> None:
    """Replace the model in `directory`, even a corrupt one, with the version in previous/.

    This takes the write lock, and renaming model.json commits it. previous/ does not change, so a
    second call cannot go back further or redo the update.
    """
    previous = directory / versions.PREVIOUS
    if not has_model(previous):
        read_model(directory)
        raise UserError(f"{directory} has no previous version, so there is nothing to undo.")
    with _acquire_lock(directory):
        restored = read_model(previous)
        try:
            current = read_model(directory)
        except UserError:
            current = None
        was_interrupted = versions.clear_interrupted_update(directory)
        if current is not None and current.revision == restored.revision:
            _remove_unreferenced_weights(directory)
            raise UserError(
                f"{directory} already equals its previous version, so there is nothing to undo."
            )
        if current is not None and was_interrupted:
            raise UserError(
                f"The last update of {directory} was interrupted and changed nothing, so there is "
                "nothing to undo. To undo the update before it, repeat this command."
            )
        versions.copy_previous(directory, restored.metadata.weights)
        _remove_unreferenced_weights(directory)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the write lock of `directory`, which has a model or is empty. Blocks until acquired."""
    if directory.exists() and not has_model(directory):
        if not directory.is_dir():
            raise UserError(f"{directory} is a file. Specify a model directory.")
        # An interrupted first write may have left a weights file.
        names = (p.name for p in directory.iterdir() if not _get_hash_prefix(p.name))
        if other_names := [name for name in names if name[0] != "." and name != METADATA_FILE]:
            hint = versions.format_recovery_hint(directory)
            raise UserError(
                f"{directory} holds {min(other_names)} and no {METADATA_FILE}. Use a model "
                f"directory, such as a run's model/, or a new one.{hint}"
            )
    with _acquire_lock(directory), versions.mark_update(directory):
        _remove_unreferenced_weights(directory)
        yield


@contextmanager
def _acquire_lock(directory: Path) -> Iterator[None]:
    versions.validate_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        print_status(f"Waiting for another process to finish with {directory}.")
        acquired_lock = lock.acquire()
    with acquired_lock:
        clear_staging(directory)
        yield


def has_model(directory: Path) -> bool:
    """Return whether `directory` has a model.json."""
    return (directory / METADATA_FILE).is_file()


def read_model(directory: Path) -> StoredModel:
    """Read and verify the model in `directory`, even while another process replaces it.

    Raises:
        UserError: If a file is missing, corrupt or invalid.
    """
    try:
        stored, metadata = _read_metadata(directory)
        while True:
            try:
                weights = (directory / metadata.weights).read_bytes()
                hasher = hashlib.sha256(weights)
                tensors, images = _parse_weights(directory, metadata, weights, hasher.hexdigest())
                return StoredModel(metadata, tensors, images, _compute_revision(stored, hasher))
            except FileNotFoundError:
                missing_name = metadata.weights
                stored, metadata = _read_metadata(directory)
                if metadata.weights == missing_name:
                    raise _build_missing_file_error(directory, missing_name) from None
    except UserError as error:
        raise UserError(f"{error}{versions.format_recovery_hint(directory)}") from error


def verify_sha256(path: Path, actual_sha256: str, expected_prefix: str | None) -> None:
    """Raise `UserError` if `path`'s `actual_sha256` lacks a non-empty `expected_prefix`."""
    if expected_prefix and not actual_sha256.startswith(expected_prefix):
        reason = f"its SHA-256 is {actual_sha256}, expected {expected_prefix}"
        raise build_corrupt_file_error(path, ValueError(reason))


def verify_backbone(directory: Path, metadata: ModelMetadata, actual: BackboneSpec) -> None:
    """Raise `UserError` unless `actual` has the weights hash in `directory`'s `metadata`."""
    if actual.weights_sha256 != metadata.backbone.weights_sha256:
        raise UserError(
            f"The weights of {actual.name} are not those that {directory} was trained on, "
            f"whose SHA-256 is {metadata.backbone.weights_sha256}."
        )


def build_corrupt_file_error(path: Path, error: Exception) -> UserError:
    """Return a one-line error for the weights file `path`, with `error` as the reason."""
    reason = " ".join(str(error).split())[:300].rstrip(".")
    return UserError(f"{path} is damaged or from another model: {reason}.")


def _build_missing_file_error(directory: Path, name: str) -> UserError:
    return UserError(
        f"{directory} has no {name}. Use a finished run's model/, or one from `learn`."
    )


def _serialize_weights(
    metadata: ModelMetadata, model: PromptedClassifier, images: Iterable[tuple[int, int]]
) -> bytes:
    table = torch.tensor(sorted(images), dtype=torch.long).view(-1, 2)
    header = {_FIXED_FIELDS: json.dumps(metadata.dump_fixed_fields())}
    return safetensors.torch.save(model.get_learned_state() | {_IMAGES: table}, header)


def _parse_weights(
    directory: Path, metadata: ModelMetadata, weights: bytes, sha256: str
) -> tuple[dict[str, Tensor], LearnedImages]:
    path = directory / metadata.weights
    expected_prefix = metadata.weights_file_sha256 or _get_hash_prefix(path.name)
    verify_sha256(path, sha256, expected_prefix)
    try:
        state = safetensors.torch.load(weights)
        images = frozenset((d, label) for d, label in state.pop(_IMAGES, torch.empty(0)).tolist())
        # safetensors has no metadata API for bytes. The JSON header follows its 8-byte length.
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        saved_fields = json.loads(header.get("__metadata__", {}).get(_FIXED_FIELDS, "{}"))
    except (SafetensorError, TypeError, ValueError) as error:
        raise build_corrupt_file_error(path, error) from error
    for name, value in metadata.dump_fixed_fields().items():
        if saved_fields.get(name, value) != value:
            raise UserError(
                f"In {directory / METADATA_FILE}, {name} is {reprlib.repr(value)}, but the "
                f"weights were saved with {json.dumps(saved_fields[name])[:300]}. Restore it."
            )
    return state, images


def _get_hash_prefix(file_name: str) -> str | None:
    match = re.match(WEIGHTS_PATTERN, file_name)
    return match[1] if match else None


def _is_same_model(first: ModelMetadata, second: ModelMetadata) -> bool:
    """Compare as JSON, in which a tuple equals a list, and ignore the weights' file name."""
    dumps = {json.dumps(each.model_dump(exclude={"weights"})) for each in (first, second)}
    return len(dumps) == 1


def _remove_unreferenced_weights(model_directory: Path) -> None:
    if paths := versions.find_unreferenced_weights(model_directory):
        read_model(model_directory)  # an edited or corrupt model.json must not cause a deletion
        for path in paths:
            path.unlink()


def _compute_revision(metadata: ModelMetadata, weights_hasher: "hashlib._Hash") -> str:
    digest = weights_hasher.copy()
    digest.update(json.dumps(metadata.dump_for_revision()).encode())
    return digest.hexdigest()


def _read_metadata(directory: Path) -> tuple[ModelMetadata, ModelMetadata]:
    if not has_model(directory):
        raise _build_missing_file_error(directory, METADATA_FILE)
    return parse_metadata(directory / METADATA_FILE, versions.get_run_directory(directory))
