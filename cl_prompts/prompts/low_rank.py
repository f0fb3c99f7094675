"""Pools with linear routers, whose components merge into the tower's weights."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.backbones import Adapter, Insertion, Insertions, Tower, WeightUpdate
from cl_prompts.backbones.block import Block
from cl_prompts.prompts.base import Prompts
from cl_prompts.prompts.placement import Placement
from cl_prompts.prompts.pool import ComponentPool
from cl_prompts.prompts.routers import LinearRouter
from cl_prompts.prompts.task import TaskData
from cl_prompts.settings.types import LayerSite
from cl_prompts.utils.errors import UserError


class Factors(NamedTuple):
    """The weight update `components.T @ keys`: LoRA's B transposed, and its A."""

    keys: Tensor  # [rank, input width]
    components: Tensor  # [rank, output width]


class LowRankPrompts(Prompts):
    """The base of methods whose pools each have a `LinearRouter` and serve one layer.

    While a task trains, its group is an adapter and the earlier groups are merged into a copy of
    the weights. After `finish_task` every group is, so a pass costs what the plain tower's does.
    """

    is_merged: Tensor

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        self.register_buffer("is_merged", torch.tensor(True))
        self._merges_all = True  # `is_merged` on the host, as reading it would stall a device
        self._updates: dict[int, WeightUpdate] = {}
        self.register_load_state_dict_post_hook(_reset_updates)

    @property
    def reads_query(self) -> bool:
        return False

    def list_layers(self) -> Iterable[tuple[int, LayerSite, ComponentPool]]:
        """Return each pool with the block index and the site of its layer."""
        return [
            (placement.blocks[0], cast(LayerSite, placement.location), pool)
            for pool, placement in self._pair_pools()
        ]

    def get_factors(self, pool: ComponentPool) -> Factors:
        """Return the update of all the components of `pool`."""
        keys = cast(LinearRouter, pool.router).get_keys()
        return Factors(keys, pool.get_components())

    def split_factors(self, pool: ComponentPool) -> tuple[Factors, Factors]:
        """Return the parts of `pool`'s update that are fixed and that train during a task."""
        keys, components = self.get_factors(pool)
        sizes = [len(keys) - len(pool.components.groups[-1]), len(pool.components.groups[-1])]
        fixed, trained = map(Factors, keys.split(sizes), components.split(sizes))
        return fixed, trained

    def build_adapter(self, site: LayerSite, factors: Factors) -> Adapter:
        """Return the insertion at `site` of the `factors` that train."""
        return Adapter(site, partial(_map_tokens, *factors))

    def start_task(self) -> None:
        super().start_task()
        self.is_merged.fill_(False)
        self.reset_updates()

    def finish_task(self, task: TaskData) -> None:
        """Merge the task's group. A subclass calls this after its last change to the pools."""
        self.is_merged.fill_(True)
        self.reset_updates()

    def get_weight_updates(self) -> dict[int, WeightUpdate]:
        """Return the merged part by block index: during a task, only the fixed factors."""
        for block, _, pool in self.list_layers():
            if not (block in self._updates or pool.is_empty):
                self._updates[block] = WeightUpdate(partial(self._compute_updates, block))
        return dict(self._updates)

    def prepare(self, tower: Tower) -> None:
        for block, update in self.get_weight_updates().items():
            cast(Block, tower.blocks[block]).merge_update(update)

    def reset_updates(self) -> None:
        """Drop the merged weights, after a change to the factors that they hold."""
        self._merges_all, self._updates = bool(self.is_merged), {}

    def forward(self, query: Tensor) -> Insertions:
        if self._uses_pools:
            return super().forward(query)
        by_block: dict[int, list[Insertion]] = {
            block: [update] for block, update in self.get_weight_updates().items()
        }
        for block, site, pool in self.list_layers():
            if not (self._merges_all or pool.is_empty):
                by_block[block].append(self.build_adapter(site, self.split_factors(pool)[1]))
        return by_block

    def compute_orthogonality_penalty(self) -> None:
        return None

    def _validate_placement(self, placement: Placement, length: int) -> None:
        super()._validate_placement(placement, length)
        if placement.location == "mlp" or not placement.is_adapter or len(placement.blocks) > 1:
            raise UserError(
                f"A low-rank pool serves one linear layer, not the location {placement.location!r} "
                f"of the blocks {list(placement.blocks)}."
            )

    @torch.no_grad()
    def _compute_updates(self, block_index: int) -> Iterator[tuple[LayerSite, Tensor]]:
        for block, site, pool in self.list_layers():
            if block == block_index:
                factors = (
                    self.get_factors(pool) if self._merges_all else self.split_factors(pool)[0]
                )
                yield site, factors.components.T @ factors.keys


def _map_tokens(keys: Tensor, components: Tensor, tokens: Tensor) -> Tensor:
    return F.linear(tokens, keys.to(tokens.dtype)) @ components.to(tokens.dtype)


def _reset_updates(prompts: LowRankPrompts, *hook_arguments: object) -> None:
    prompts.reset_updates()
