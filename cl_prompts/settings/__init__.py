"""The settings that all methods share, each declared once with its description. No torch."""

from cl_prompts.settings.groups import (
    AugmentSettings,
    PreprocessSettings,
    RuntimeSettings,
    ViewSettings,
)
from cl_prompts.settings.head import HeadSettings
from cl_prompts.settings.scenario import ScenarioSettings
from cl_prompts.settings.schema import (
    RUNTIME_SETTINGS,
    SCENARIO_SETTINGS,
    VIEW_SETTINGS,
    ModelSettings,
    Settings,
    StrategySettings,
)
from cl_prompts.settings.types import HEADS, MAX_RUN_COUNT, MAX_SEED

__all__ = [
    "HEADS",
    "MAX_RUN_COUNT",
    "MAX_SEED",
    "RUNTIME_SETTINGS",
    "SCENARIO_SETTINGS",
    "VIEW_SETTINGS",
    "AugmentSettings",
    "HeadSettings",
    "ModelSettings",
    "PreprocessSettings",
    "RuntimeSettings",
    "ScenarioSettings",
    "Settings",
    "StrategySettings",
    "ViewSettings",
]
