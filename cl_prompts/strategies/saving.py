"""A strategy's model as a directory that `predict`, `learn` and `load` open."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_prompts import recipes
from cl_prompts.model import PromptedClassifier
from cl_prompts.settings import Settings
from cl_prompts.storage import model_files
from cl_prompts.utils.errors import UserError

# What a model gets if its images did not come from `load_benchmark`: a resize and a central crop.
DEFAULT_PREPROCESSING = {"test_crop": 1.0, "squash": False, "interpolation": "bilinear"}
PREPROCESSING_SETTINGS = {*DEFAULT_PREPROCESSING, "pixel_max"}


def save_model(
    model: PromptedClassifier,
    directory: Path,
    class_names: Sequence[str] | None,
    recipe: Settings,
    overrides: Mapping[str, Any],
) -> None:
    """Write `model` to the new `directory`, with the settings of `recipe` and `overrides`.

    Without `class_names`, the names are the model's, or else the labels.
    """
    if not model.known_classes:
        raise UserError("The model has no classes. Train it before saving it.")
    if directory.exists():
        raise UserError(f"{directory} already exists. Save the model to a new directory.")
    class_count, origin = max(model.known_classes) + 1, model.tower.origin
    names = list(class_names or model.class_names or map(str, range(class_count)))
    is_distinct = not class_names or len(set(names) - {""}) == len(names)  # ImageNet's own repeat
    if len(names) < class_count or not is_distinct:
        raise UserError(
            f"class_names needs a distinct, non-empty name for each label below {class_count}, "
            f"got {reprlib.repr(names)}."
        )
    values = recipe.model_dump() | model.prompts.options | dict(overrides)
    values |= {"backbone": origin.name, "image_size": origin.image_size}
    values |= {"normalize": origin.normalize}
    schema = type(recipe)
    settings = recipes.validate_settings(schema, {key: values[key] for key in schema.model_fields})
    model.validate_parts()
    model_files.validate_savable(model, settings)
    metadata = model_files.build_metadata(model, Path(settings.method).stem, settings)
    directory.parent.mkdir(parents=True, exist_ok=True)
    model_files.create_model(directory, metadata.model_copy(update={"class_names": names}), model)
