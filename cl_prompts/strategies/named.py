"""Strategy classes whose defaults are a recipe's, for ten tasks on CIFAR-100."""

from typing import Any

from cl_prompts import recipes
from cl_prompts.backbones import Tower
from cl_prompts.registry import find_method, resolve_class
from cl_prompts.strategies.base import DEFAULT_SCENARIO, PromptStrategy


class RecipeStrategy(PromptStrategy):
    """Builds the prompts of `recipe` on `backbone`. `arguments` may also override their options."""

    def __init__(self, *, backbone: Tower, **arguments: Any) -> None:
        settings = recipes.resolve_settings(self.recipe, DEFAULT_SCENARIO, {})
        defaults = settings.get_prompt_options(task_count=10)
        options = {key: arguments.pop(key, default) for key, default in defaults.items()}
        prompts = resolve_class(find_method(settings.method).prompts)(backbone, **options)
        super().__init__(backbone=backbone, prompts=prompts, **arguments)


class Coda(RecipeStrategy):
    """CODA-Prompt. It takes `components_per_task` in place of `pool_size`."""

    recipe = "coda"


class CodaPlus(RecipeStrategy):
    """CODA-Prompt's pool with every token as a query, and an LDA head."""

    recipe = "coda-plus"


class CodaLora(RecipeStrategy):
    """CODA-Prompt's pool as low-rank updates that merge into the weights, and a QDA head."""

    recipe = "coda-lora"


class L2P(RecipeStrategy):
    """Learning to Prompt."""

    recipe = "l2p"


class DualPrompt(RecipeStrategy):
    """DualPrompt."""

    recipe = "dualprompt"


class VPT(RecipeStrategy):
    """Deep Visual Prompt Tuning."""

    recipe = "vpt-deep"


class Frozen(RecipeStrategy):
    """A head on the frozen backbone."""


class Finetune(RecipeStrategy):
    """Fine-tuning of a copy of the backbone."""

    recipe = "finetune"
