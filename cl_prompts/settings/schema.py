"""The combinations of groups that a run, a strategy and a model read."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import ValidationInfo, field_validator

from cl_prompts.settings import groups
from cl_prompts.settings.head import HeadSettings
from cl_prompts.settings.scenario import ScenarioSettings
from cl_prompts.settings.speed import SpeedSettings
from cl_prompts.settings.training import TrainingSettings
from cl_prompts.settings.types import HEADS, declare
from cl_prompts.utils.errors import UserError

RUNTIME_SETTINGS = set(groups.RuntimeSettings.model_fields)
SCENARIO_SETTINGS = set(ScenarioSettings.model_fields)
VIEW_SETTINGS = set(groups.ViewSettings.model_fields)


class ModelSettings(SpeedSettings, HeadSettings):
    """What `build_model` reads."""


class StrategySettings(groups.RuntimeSettings, TrainingSettings, ModelSettings):
    """What a `PromptStrategy` reads."""


class Settings(
    groups.ViewSettings,
    StrategySettings,
    groups.AugmentSettings,
    groups.PreprocessSettings,
    ScenarioSettings,
    groups.MethodSettings,
):
    """The settings of a run. A method's subclass adds the options of its `Prompts`.

    Attributes:
        FAST: The values that `fast` sets.
        UPDATABLE: The method's own settings that a later `learn` may change.
        SIZE_LIMITS: Upper limits on the products of the method's settings that size one tensor.
    """

    FAST: ClassVar[dict[str, Any]] = {"int8_training": True}
    UPDATABLE: ClassVar[set[str]] = set()
    SIZE_LIMITS: ClassVar[dict[tuple[str, ...], int]] = {}

    test_time: Literal["tpt", "zero"] | None = declare(
        "Predict from many views of each image. `tpt` needs a method with a prompt", None
    )

    @field_validator("epochs")
    @classmethod
    def _validate_epochs(cls, epochs: int, info: ValidationInfo) -> int:
        head = HEADS.get(info.data.get("head", ""))
        if epochs == 0 and not (head and head.reads_class_names):
            raise ValueError("only CLIP's methods work with no training")
        return epochs

    @property
    def is_validating(self) -> bool:
        """Whether the run evaluates on validation images, not test images."""
        return self.official_validation or self.validation_share is not None

    @property
    def approximations(self) -> dict[str, Any]:
        """The speed settings that are in effect, by name."""
        names = SpeedSettings.model_fields.keys() - {"fast", "full_size_share"}
        used = self.model_dump(include=names, exclude_defaults=True)
        return used | ({"full_size_share": self.full_size_share} if "train_scale" in used else {})

    def get_prompt_options(self, task_count: int) -> dict[str, Any]:
        """Return the subclass's settings as keyword arguments, for a run of `task_count` tasks."""
        return self.model_dump(exclude=set(Settings.model_fields))

    @classmethod
    def list_updatable(cls) -> set[str]:
        """Return the settings that a later `learn` may change. The others define the model."""
        names = {*TrainingSettings.model_fields, *groups.AugmentSettings.model_fields}
        return names | RUNTIME_SETTINGS - {"device"} | {"pixel_max"} | cls.UPDATABLE

    @classmethod
    def validate_sizes(cls, values: Mapping[str, Any]) -> None:
        """Raise `UserError` if a product of `values`, by setting name, exceeds its limit.

        A list counts as its length and an absent setting as 1, but the first must be present.
        """
        limits = {
            ("batch_size", "image_size", "image_size"): 2**32,
            ("views", "image_size", "image_size"): 2**30,
        }
        for keys, limit in (limits | cls.SIZE_LIMITS).items():
            factors = [
                (key, len(value) if isinstance(value, list) else value)
                for key in keys
                if isinstance(value := values.get(key), int | list)
            ]
            if keys[0] in values and (product := math.prod(size for _, size in factors)) > limit:
                expression = " × ".join(f"{key} ({size})" for key, size in factors)
                raise UserError(f"{expression} is {product}, above the limit of {limit}.")
