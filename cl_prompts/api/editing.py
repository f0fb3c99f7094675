"""The renaming, merging and removal of classes. Each function returns a changed copy."""

import logging
from typing import Any, NamedTuple

from torch import Tensor

from cl_prompts.api.predictor import Predictor
from cl_prompts.data.layout.class_names import validate_distinct_names
from cl_prompts.data.layout.directory_tree import normalize_name
from cl_prompts.heads.class_words import validate_descriptive_names
from cl_prompts.model import PromptedClassifier
from cl_prompts.storage.history import HistoryEntry
from cl_prompts.storage.model_files import LearnedImages
from cl_prompts.storage.restore import restore_model
from cl_prompts.utils.errors import UserError, build_unknown_name_error
from cl_prompts.utils.rng import SETUP_TASK_INDEX, seed_task_rng

log = logging.getLogger(__name__)


class Edit(NamedTuple):
    """A changed model, with its learned images and the entry for its history."""

    model: PromptedClassifier
    images: LearnedImages
    entry: HistoryEntry


def copy_model(
    predictor: Predictor, tensors: dict[str, Tensor] | None = None, **fields: Any
) -> PromptedClassifier:
    """Rebuild `predictor`'s model as loading would, with other `tensors` and metadata `fields`."""
    model, metadata = predictor.model, predictor.metadata.model_copy(update=fields)
    tensors = model.get_learned_state() if tensors is None else tensors
    return restore_model(metadata, tensors, model.tower, predictor.method, predictor.head)


def rename_class(predictor: Predictor, old_name: str, new_name: str, merge: bool) -> Edit:
    """Rename `predictor`'s class `old_name` or, with `merge`, merge it into `new_name`."""
    names, source = list(predictor.class_names), _find_label(predictor, old_name)
    old_name, new_name = names[source], new_name if new_name in names else normalize_name(new_name)
    if not new_name.strip():
        raise UserError(f"The new name must not be blank, got {new_name!r}.")
    if new_name == old_name:
        raise UserError(f"The class is already named {new_name!r}.")
    if merge:
        return _merge_classes(predictor, source, _find_label(predictor, new_name))
    if new_name in names:
        raise UserError(
            f"The class {new_name!r} exists. To merge {old_name!r} into it, pass --merge."
        )
    validate_distinct_names([new_name], [name for name in names if name != old_name])
    if predictor.model.head.reads_class_names:
        validate_descriptive_names([new_name])
    names[source] = new_name
    model = copy_model(predictor, class_names=names, class_words=_select_words(predictor, names))
    entry = HistoryEntry(action="rename", classes=[old_name, new_name])
    return Edit(model, predictor.learned_images, entry)


def remove_class(predictor: Predictor, name: str) -> Edit:
    """Remove `predictor`'s class `name`, and the record of its images."""
    label = _find_label(predictor, name)
    name = predictor.class_names[label]
    if not predictor.model.known_classes - {label}:
        raise UserError(f"{name!r} is the model's only class. Delete the model instead.")
    entry = HistoryEntry(action="remove", classes=[name])
    return Edit(*_drop_label(predictor, label, None), entry)


def _merge_classes(predictor: Predictor, source: int, target: int) -> Edit:
    names = [predictor.class_names[label] for label in (source, target)]
    for label, name in zip((source, target), names, strict=True):
        if label not in predictor.model.known_classes:
            raise UserError(f"The class {name!r} has learned no image. Remove it instead.")
    if (head := predictor.model.head).is_trainable and not head.reads_class_names:
        log.warning("A trained head merges well only classes that look alike. Evaluate the result.")
    entry = HistoryEntry(action="merge", classes=names)
    return Edit(*_drop_label(predictor, source, target), entry)


def _drop_label(
    predictor: Predictor, source: int, target: int | None
) -> tuple[PromptedClassifier, LearnedImages]:
    """Drop the class `source`, after merging it into any `target`. Later labels decrease by 1."""
    kept_labels = [label for label in range(len(predictor.class_names)) if label != source]
    new_labels = {label: index for index, label in enumerate(kept_labels)}
    if target is not None:
        new_labels[source] = new_labels[target]

    model = copy_model(predictor)
    last_label = max(model.known_classes - {source})  # the heads have no row beyond it
    heads = dict.fromkeys([model.training_head, model.head])
    if target is not None:
        with seed_task_rng(0, SETUP_TASK_INDEX, model.tower.device):  # a head may draw samples
            for head in heads:
                head.merge_classes(source, target)
    for head in heads:
        head.select_classes([label for label in kept_labels if label <= last_label])

    names = [predictor.class_names[label] for label in kept_labels]
    tasks = [
        sorted({new_labels[label] for label in task if label in new_labels})
        for task in model.task_classes
    ]
    fields = {"task_classes": tasks, "class_words": _select_words(predictor, names)}
    try:
        model = copy_model(predictor, model.get_learned_state(), class_names=names, **fields)
    except RuntimeError as error:
        raise UserError(
            f"This model cannot drop a class: {type(model.prompts).__name__} or its head "
            f"{type(model.head).__name__} has state for each class that cannot be re-indexed. "
            "Learn a new model."
        ) from error
    pairs = predictor.learned_images
    return model, frozenset((digest, new_labels[i]) for digest, i in pairs if i in new_labels)


def _find_label(predictor: Predictor, name: str) -> int:
    names = predictor.class_names
    name = name if name in names else normalize_name(name)
    if name not in names:
        raise build_unknown_name_error("class", name, names)
    if (count := names.count(name)) > 1:
        raise UserError(f"{count} classes are named {name!r}. Rename one in model.json.")
    return names.index(name)


def _select_words(predictor: Predictor, names: list[str]) -> dict[str, str]:
    return {name: text for name, text in predictor.model.class_words.items() if name in names}
