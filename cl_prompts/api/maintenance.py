"""Updates of a model directory other than `learn`. Each is atomic, and holds the write lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cl_prompts.api.classifier import Classifier
from cl_prompts.api.loading import load
from cl_prompts.storage import model_files, versions
from cl_prompts.storage.history import erase_class
from cl_prompts.utils.io import StrPath


def rename(
    model: StrPath, old_name: str, new_name: str, *, merge: bool = False, **load_options: Any
) -> None:
    """Apply `Classifier.rename` to the directory `model`. `load_options` go to `load`."""
    with _update_directory(model, load_options) as classifier:
        classifier.rename(old_name, new_name, merge=merge)


def remove(model: StrPath, name: str, *, purge: bool = False, **load_options: Any) -> None:
    """Apply `Classifier.remove` to the directory `model`. `load_options` go to `load`.

    `purge` also erases the class from the history, and deletes the previous version.
    """
    with _update_directory(model, load_options, keeps_previous=not purge) as classifier:
        classifier.remove(name)
        if purge:
            history = classifier.metadata.history
            erased = erase_class(history, history[-1].classes[0])
            classifier.metadata = classifier.metadata.model_copy(update={"history": erased})


def calibrate(
    model: StrPath,
    images: StrPath,
    *,
    label: str | None = None,
    batch_size: int | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Apply `Classifier.calibrate` to the directory `model`. `load_options` go to `load`."""
    with _update_directory(model, load_options) as classifier:
        return classifier.calibrate(images, label=label, batch_size=batch_size)


def undo(model: StrPath) -> None:
    """Restore the version of the directory `model` from before its last update."""
    model_files.restore_previous(Path(model).expanduser())


@contextmanager
def _update_directory(
    model: StrPath, load_options: dict[str, Any], keeps_previous: bool = True
) -> Iterator[Classifier]:
    directory = Path(model).expanduser()
    if not model_files.has_model(directory):
        model_files.read_model(directory)  # raises, before the lock would create the directory
    with model_files.lock_directory(directory):
        yield (classifier := load(directory, **load_options))
        contents = classifier.metadata, classifier.model, classifier.learned_images
        model_files.replace_model(directory, *contents)
        if not keeps_previous:
            versions.delete_previous(directory)
