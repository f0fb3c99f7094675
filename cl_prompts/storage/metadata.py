"""The schema of model.json, and the validation of a file that may have been edited by hand."""

import inspect
import reprlib
from collections import Counter
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from cl_prompts.backbones import BackboneSpec
from cl_prompts.model import PromptedClassifier
from cl_prompts.registry import DATASETS, METHOD_MODULES, find_method, resolve_class
from cl_prompts.settings import VIEW_SETTINGS, ModelSettings, PreprocessSettings, Settings, types
from cl_prompts.storage import migrations
from cl_prompts.storage.history import HistoryEntry
from cl_prompts.utils.errors import UserError, build_unknown_name_error
from cl_prompts.utils.io import read_versioned_json

METADATA_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
WEIGHTS_PATTERN = r"^weights(?:-([0-9a-f]{12}))?\.safetensors$"  # group 1: the SHA-256 prefix

_PREPROCESSING_FIELDS = "test_crop", "squash", "interpolation"
# Those of `ModelSettings` that only `settings` stores. Merging classes repeats an alignment.
_MODEL_SETTINGS = {
    *("query_scale", "int8_evaluation", "training_head", "keep_alignment"),
    *("alignment_epochs", "alignment_temperature", "alignment_variance"),
    *("alignment_rank", "alignment_samples"),
}
_INFERENCE_SETTINGS = {"pixel_max", "test_time", *_MODEL_SETTINGS, *VIEW_SETTINGS}


class ModelMetadata(BaseModel):
    """model.json. Early files lack the fields that have defaults. Append new fields at the end."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    format_version: int
    method: str
    prompts: dict[str, object]
    head: types.HeadName
    ridge_features: types.RidgeFeatureCount = Settings.model_fields["ridge_features"].default
    cosine_scale: types.Positive | None = None
    backbone: BackboneSpec
    precision: Literal["fp32", "bf16", "fp16"]
    test_crop: types.CropFraction
    squash: bool = False
    interpolation: types.Interpolation = "bilinear"
    class_names: list[str]  # by label
    task_classes: list[list[int]]  # a task is empty if its classes were removed
    head_only_tasks: list[int] = []
    strategy: str | None = None
    settings: dict[str, Any] | None = None  # for later updates
    weights: Annotated[str, Field(pattern=WEIGHTS_PATTERN)] = WEIGHTS_FILE
    weights_file_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    class_words: dict[str, str] = {}  # texts that replace some of `class_names`
    history: list[HistoryEntry] = []  # empty if it is only the tasks of a run

    @field_validator("backbone", mode="before")
    @classmethod
    def _parse_backbone(cls, backbone: Any) -> BackboneSpec:
        return TypeAdapter(BackboneSpec).validate_python(backbone)  # strict mode rejects a dict

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str) -> str:
        if method in METHOD_MODULES and find_method(method).is_grounding:
            raise ValueError(f"{method} is not a classification method")
        return method

    def get_model_settings(self, head: str | None = None) -> ModelSettings:
        """Return the settings for `build_model`, with `head` overriding the stored name."""
        stored = migrations.get_legacy_head_values(self.head) | (self.settings or {})
        values = self.model_dump(include={"ridge_features", "cosine_scale"})
        values |= {key: stored[key] for key in stored.keys() & _MODEL_SETTINGS}
        return ModelSettings(head=head or self.head, **values)

    def get_preprocessing(self) -> PreprocessSettings:
        """Return the settings that convert an image file to the model's input."""
        values = self.model_dump(include={*_PREPROCESSING_FIELDS})
        pixel_max = (self.settings or {}).get("pixel_max")
        return PreprocessSettings(normalize=self.backbone.normalize, pixel_max=pixel_max, **values)

    def replace_classes(self, model: PromptedClassifier) -> Self:
        """Return a copy with the class names and the task history of `model`."""
        return self.model_copy(update={"class_names": model.class_names} | model.get_task_history())

    def list_history(self) -> list[HistoryEntry]:
        """Return `history`, or an entry for each task if the model has recorded none."""
        return self.history or [
            HistoryEntry(
                action="learn",
                classes=[self.class_names[label] for label in labels],
                adapted=index not in self.head_only_tasks,
            )
            for index, labels in enumerate(self.task_classes)
        ]

    def dump_for_revision(self) -> dict[str, Any]:
        """Return the fields that a revision hashes.

        Fields after `weights` are omitted at their defaults, so that appending one does not change
        the revision of an existing model, which runs store as `init_revision`. The history's times
        are omitted, so that equal updates give equal revisions.
        """
        names = list(ModelMetadata.model_fields)
        appended_names = set(names[names.index("weights") + 1 :])
        omitted_names = appended_names - self.model_dump(exclude_defaults=True).keys()
        fields = self.model_dump(exclude=omitted_names)
        for entry in fields.get("history") or []:
            del entry["time"]
        return fields

    def dump_fixed_fields(self) -> dict[str, Any]:
        """Return the fields that must not change after the weights are saved, by name."""
        head_fields = {"head", "ridge_features", "cosine_scale", "task_classes", "head_only_tasks"}
        return self.model_dump(include={"prompts", *head_fields, *_PREPROCESSING_FIELDS}) | {
            "backbone.image_size": self.backbone.image_size,
            "backbone.normalize": self.backbone.normalize,
            "the length of class_names": len(self.class_names),
        }


def parse_metadata(path: Path, run_directory: Path) -> tuple[ModelMetadata, ModelMetadata]:
    """Return the model.json at `path` as it is stored, and upgraded with `run_directory`'s config.

    Raises:
        UserError: If a field has an invalid type or value. The message names the field.
    """
    fields = read_versioned_json(path)
    try:
        _validate_field_names(fields)
        stored = ModelMetadata.model_validate(fields)
        changes = migrations.upgrade_metadata(dict(stored), run_directory)
        metadata = stored.model_copy(update=changes)
        if stored.format_version == 1 and [] in stored.task_classes:
            raise UserError("task_classes has an empty task.")
        _validate_classes(metadata)
        _validate_settings(metadata)
        _validate_prompt_options(metadata)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"In {path}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except UserError as error:
        raise UserError(f"In {path}, {error}") from None
    return stored, metadata


def validate_stored_settings(schema: type[Settings], settings: Mapping[str, Any]) -> None:
    """Validate each of a stored file's `settings` against `schema`. Absent keys are allowed.

    Raises:
        UserError: If a key is unknown, or a value has an invalid type or range.
    """
    for key, value in settings.items():
        if key not in (names := schema.model_fields):
            raise UserError(f"settings: {build_unknown_name_error('setting', key, names)}")
        _validate_value(f"settings.{key}", value, schema, key)


def _validate_field_names(fields: Mapping[str, Any]) -> None:
    """Reject a misspelled field, whose default would apply silently. Other extras are ignored."""
    absent_names = ModelMetadata.model_fields.keys() - fields.keys()
    for name in fields.keys() - ModelMetadata.model_fields.keys():
        if matches := get_close_matches(name.lower(), absent_names, cutoff=0.8):
            raise UserError(f"{name}: unknown field. Did you mean {matches[0]}?")


def _validate_classes(metadata: ModelMetadata) -> None:
    names, tasks = metadata.class_names, metadata.task_classes
    if unnamed_labels := {label for task in tasks for label in task} - set(range(len(names))):
        raise UserError(f"class_names has no entry for task_classes' label {min(unnamed_labels)}.")
    if any(len(set(task)) < len(task) for task in tasks):
        raise UserError("task_classes repeats a label within a task.")
    indices = metadata.head_only_tasks
    if len(set(indices) & set(range(len(tasks)))) < len(indices):
        raise UserError(f"head_only_tasks must be distinct indices below {len(tasks)}.")
    # CoOp's data sets identify a class by label: ImageNet has two named "missile".
    dataset = str((metadata.settings or {}).get("dataset"))
    if not DATASETS.get(dataset, "").startswith("cl_prompts.data.datasets.coop:"):
        if "" in names:
            raise UserError(f"class_names has an empty name at index {names.index('')}.")
        for name, count in Counter(names).items():
            if count > 1:
                raise UserError(f"class_names has {name!r} {count} times. Names must be unique.")


def _validate_settings(metadata: ModelMetadata) -> None:
    settings = metadata.settings or {}
    _validate_value("backbone.image_size", metadata.backbone.image_size, Settings, "image_size")
    if metadata.method in METHOD_MODULES:
        validate_stored_settings(find_method(metadata.method).settings, settings)
    else:  # a user's schema is in a file that has not been loaded
        inference_settings = {key: settings[key] for key in settings.keys() & _INFERENCE_SETTINGS}
        validate_stored_settings(Settings, inference_settings)
    for key in _PREPROCESSING_FIELDS:
        if settings.get(key, value := getattr(metadata, key)) != value:
            raise UserError(f"{key} is {value!r} but settings.{key} is {settings[key]!r}.")


def _validate_prompt_options(metadata: ModelMetadata) -> None:
    """Validate a built-in method's options as the settings that they were derived from."""
    for key in ("method", "head"):  # `--init` applies the options as settings, which would run it
        if types.is_python_file(name := str(metadata.prompts.get(key))):
            raise UserError(f"prompts.{key}={name!r}: an option must not name a Python file.")
    if metadata.method not in METHOD_MODULES:
        return
    method = find_method(metadata.method)
    signature = inspect.signature(resolve_class(method.prompts).__init__)
    try:
        signature.bind(None, None, **metadata.prompts)
    except TypeError as error:
        raise UserError(f"prompts: {error}.") from None
    for option, value in metadata.prompts.items():
        key = option if option in method.settings.model_fields else "pool_size"  # CODA divides it
        _validate_value(f"prompts.{option}", value, method.settings, key)
    method.settings.validate_sizes(metadata.prompts)


def _validate_value(location: str, value: Any, schema: type[Settings], key: str) -> None:
    try:
        _get_adapter(schema, key).validate_python(value, strict=True)
    except ValidationError as error:
        raise UserError(f"{location}={reprlib.repr(value)}: {error.errors()[0]['msg']}.") from None


@cache
def _get_adapter(schema: type[Settings], key: str) -> TypeAdapter[Any]:
    annotation = schema.model_fields[key].rebuild_annotation()
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
