"""SD-LoRA (Wu et al., ICLR 2025)."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_prompts.backbones import Tower
from cl_prompts.prompts import ComponentPool, Factors, LinearRouter, LowRankPrompts, zeros
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.types import LayerSite, declare

_SITES: tuple[LayerSite, ...] = "query", "value"


class SdLoraSettings(Settings):
    """SD-LoRA."""

    rank: types.ComponentCount = declare("The rank of each task's update of a layer")
    initial_magnitude: types.Positive = declare("The value that all magnitudes start a task at")


class _ScaledRouter(LinearRouter):
    """Multiplies the keys by `compute_scales()` [components, 1]."""

    def __init__(self, width: int, compute_scales: Callable[[], Tensor]) -> None:
        super().__init__(width)
        self.compute_scales = compute_scales

    def get_keys(self) -> Tensor:
        return self.compute_scales() * self.keys()


class SdLoraPrompts(LowRankPrompts):
    """Query and value pools with one magnitude for each task, which every later task relearns."""

    def __init__(self, tower: Tower, *, rank: int, initial_magnitude: float) -> None:
        super().__init__(tower)
        self.rank, self.initial_magnitude = rank, initial_magnitude
        self.magnitudes = nn.Parameter(torch.empty(0))
        for block in range(len(tower.blocks)):
            for site in _SITES:
                router = _ScaledRouter(tower.width, partial(self._compute_scales, len(self.pools)))
                self.add_pool(
                    router, blocks=[block], size=rank, per_task=True, location=site, start=zeros
                )

    def start_task(self) -> None:
        super().start_task()
        shape = (len(self.magnitudes) + 1,)
        self.magnitudes = nn.Parameter(self.magnitudes.new_full(shape, self.initial_magnitude))

    def split_factors(self, pool: ComponentPool) -> tuple[Factors, Factors]:
        """No group is fixed during a task, as each has a magnitude that trains."""
        keys, components = self.get_factors(pool)
        return Factors(keys[:0], components[:0]), Factors(keys, components)

    def _compute_scales(self, pool_index: int) -> Tensor:
        """Return each component's magnitude, for earlier tasks divided by their factors' norms."""
        pool, task_count = self.list_pools()[pool_index], len(self.magnitudes)
        with torch.no_grad():
            key_norms, component_norms = (
                rows().view(task_count, -1)[:-1].norm(dim=1)
                for rows in (cast(LinearRouter, pool.router).keys, pool.components)
            )
            norms = F.pad(key_norms * component_norms, (0, 1), value=1)
            norms = norms.masked_fill(norms == 0, 1)  # a group that never had a gradient
        return (self.magnitudes / norms)[:, None].expand(-1, self.rank).reshape(-1, 1)


method = Method(prompts=SdLoraPrompts, settings=SdLoraSettings)
