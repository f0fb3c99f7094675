"""Which components each task's test images use."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from avalanche.evaluation import PluginMetric
from torch import Tensor

from cl_prompts.prompts import ComponentPool


class ComponentUse(PluginMetric):
    """Each component's percentage of all routers' absolute weights, by test task."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.percentages: dict[int, list[float]] = {}

    def result(self) -> list[list[float]]:
        """Return [tasks, components] in percent. Empty if nothing is routed."""
        return [self.percentages[task] for task in sorted(self.percentages)]

    def state_dict(self) -> dict[str, Any]:
        return {"percentages": self.result()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.percentages = dict(enumerate(state["percentages"]))

    def before_eval(self, strategy: Any) -> None:
        self._pools = [
            pool
            for pool in strategy.model.prompts.modules()
            if isinstance(pool, ComponentPool) and pool.router.reads_query and not pool.is_empty
        ]
        size = max((len(pool.get_components()) for pool in self._pools), default=0)
        tasks = (each.logging().current_experience for each in strategy.current_eval_stream)
        self._sums = torch.zeros(max(tasks, default=0) + 1, size, device=strategy.device)

    def before_eval_exp(self, strategy: Any) -> None:
        if self._pools:
            strategy.model.head.prepare()  # otherwise class texts would count as images
        hook = partial(self._accumulate, strategy, strategy.experience.current_experience)
        self._hooks = [pool.router.register_forward_hook(hook) for pool in self._pools]

    def after_eval_exp(self, strategy: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        sums = self._sums[task := strategy.experience.current_experience]
        strategy.distributed.all_reduce_sum([sums])
        if sums.any():  # otherwise the features were cached, and the earlier values still hold
            self.percentages[task] = [round(s, 3) for s in (100 * sums / sums.sum()).tolist()]

    def _accumulate(
        self, strategy: Any, task: int, router: Any, inputs: Any, weights: Tensor
    ) -> None:
        """A pass may have the images of later tasks too, and a router may weight each token."""
        tasks = torch.tensor(strategy.encoded_experiences or [task], device=weights.device)
        by_image = weights.abs().reshape(len(tasks), -1, weights.shape[2]).sum(dim=1)
        self._sums[:, : weights.shape[2]].index_add_(0, tasks, by_image.float())
