"""The construction of a strategy from a recipe."""

from collections.abc import Mapping
from typing import Any

from cl_prompts import recipes
from cl_prompts.backbones import Tower
from cl_prompts.plugins.test_time import TEST_TIME_PLUGINS
from cl_prompts.registry import find_method, resolve_class
from cl_prompts.settings import VIEW_SETTINGS, Settings, StrategySettings
from cl_prompts.strategies.base import DEFAULT_SCENARIO, PromptStrategy, get_strategy_arguments
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import StrPath

_STRATEGY_SETTINGS = {*StrategySettings.model_fields, *VIEW_SETTINGS, "tasks", "test_time"}
_OTHER_SETTINGS = Settings.model_fields.keys() - (_STRATEGY_SETTINGS - {"device", "compile"})


def load_strategy(
    strategy: StrPath, *, backbone: Tower, scenario: StrPath = DEFAULT_SCENARIO, **arguments: Any
) -> PromptStrategy:
    """Return the recipe or Python file `strategy` as an Avalanche strategy on `backbone`.

    Args:
        scenario: The recipe whose settings apply, such as a longer schedule. No data is read.
        arguments: Settings as `--set` takes them, and Avalanche's arguments, such as `plugins`.
    """
    names = type(recipes.resolve_settings(str(strategy), str(scenario), {})).model_fields
    overrides = {key: arguments.pop(key) for key in list(arguments) if key in names}
    if not isinstance(overrides.get("optimizer", ""), str):  # a factory is not a setting
        arguments["optimizer"] = overrides.pop("optimizer")
    if unused := overrides.keys() & _OTHER_SETTINGS:
        raise UserError(f"Give {min(unused)} to load_backbone or load_benchmark instead.")
    if "train_mb_size" in arguments:  # the rate may scale with it
        overrides["batch_size"] = arguments.pop("train_mb_size")
    settings = recipes.resolve_settings(str(strategy), str(scenario), overrides)
    return build_strategy(settings, backbone, settings.tasks or 10, **arguments)


def build_strategy(
    settings: Settings,
    tower: Tower,
    task_count: int,
    prompt_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> PromptStrategy:
    """Return the strategy of `settings` on `tower`, for a run of `task_count` tasks.

    Args:
        prompt_options: A stored model's options, which replace those derived from `task_count`.
        arguments: Further arguments of the strategy.
    """
    method = find_method(settings.method, settings.method_sha256)
    if method.is_grounding:
        raise UserError("CPT has no tower. Build it as CPT(model=load_grounder().module).")
    options = settings.get_prompt_options(task_count)
    if method.strategy is None:
        updated = {key: options[key] for key in settings.UPDATABLE}
        options = {**(prompt_options or options), **updated}
        options = {"prompts": resolve_class(method.prompts)(tower, **options)}
    if settings.test_time:
        plugin = TEST_TIME_PLUGINS[settings.test_time](**settings.model_dump(include=VIEW_SETTINGS))
        arguments["plugins"] = [plugin, *(arguments.get("plugins") or [])]
    strategy_class = resolve_class(method.strategy or PromptStrategy)
    if not issubclass(strategy_class, PromptStrategy):
        raise UserError(f"The strategy of {settings.method} must extend PromptStrategy.")
    strategy = strategy_class(
        backbone=tower, **get_strategy_arguments(settings) | options | arguments
    )
    strategy.recipe_settings = settings
    return strategy
