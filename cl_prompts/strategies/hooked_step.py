"""The training step for strategies and plugins that take part in each micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import getattr_static
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation import PluginMetric
from torch import Tensor

from cl_prompts.training.step import TrainingStep

_HOOKS = "before_forward", "after_forward", "before_backward"
_METHODS = "forward", "criterion", "backward", *(f"_{hook}" for hook in _HOOKS)


def implements_hooks(listener: object, hooks: Sequence[str]) -> bool:
    """Return whether the plugin, metric or logger `listener` defines any of `hooks`."""
    defaults = [
        None,
        *(getattr(c, h, None) for c in (SupervisedPlugin, PluginMetric) for h in hooks),
    ]
    return any(getattr_static(listener, hook, None) not in defaults for hook in hooks)


def has_micro_batch_hooks(strategy: Any, base_class: type) -> bool:
    """Return whether `strategy` overrides part of `base_class`'s step or has such a plugin."""
    listeners = *strategy.plugins, *strategy.evaluator.metrics, *strategy.evaluator.loggers
    return (
        strategy.retain_graph
        or any(getattr_static(strategy, m) is not getattr_static(base_class, m) for m in _METHODS)
        or any(implements_hooks(listener, _HOOKS) for listener in listeners)
    )


@dataclass(frozen=True)
class HookedStep(TrainingStep):
    """Runs each micro-batch through the methods and hooks of `strategy`, which get `kwargs`."""

    strategy: Any
    kwargs: dict[str, Any]

    def compute_loss(
        self, batch: Sequence[Tensor], class_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        strategy = self.strategy
        strategy.mbatch, strategy.loss = list(batch), strategy._make_empty_loss()
        strategy.mb_encoded = None
        strategy._before_forward(**self.kwargs)
        strategy.mb_output = strategy.forward()
        strategy._after_forward(**self.kwargs)
        strategy.loss += strategy.criterion()
        strategy._before_backward(**self.kwargs)
        # An overriding `forward` may compute no query.
        _, query = strategy.mb_encoded or (None, strategy.loss.new_empty(len(batch[1]), 0))
        strategy.mb_encoded = None  # with its graph, the strategy could not be copied
        return strategy.loss, strategy.mb_output, query

    def backpropagate(self, loss: Tensor) -> None:
        self.strategy.loss = loss
        self.strategy.backward()
