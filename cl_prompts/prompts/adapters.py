"""Bottleneck adapters beside each MLP, as in AdaptFormer (Chen et al., NeurIPS 2022)."""

from functools import partial
from typing import cast

import torch.nn.functional as F
from torch import Tensor

from cl_prompts.backbones import Adapter, Insertion, Insertions, Tower
from cl_prompts.prompts.base import Prompts
from cl_prompts.prompts.initializers import kaiming_uniform, zeros
from cl_prompts.prompts.parameters import GrowingRows
from cl_prompts.prompts.routers import Router


class RectifiedRouter(Router):
    """An adapter's down projection: weight j is `scale` × ReLU(⟨query, key_j⟩ + bias_j).

    Only the newest group has weights. Its last component is the up projection's bias, so that has
    the constant weight `scale`, and no key.
    """

    def __init__(self, width: int, *, scale: float, dropout: float) -> None:
        super().__init__()
        self.keys = GrowingRows(width, kaiming_uniform)
        self.biases = GrowingRows(1, zeros)
        self.scale, self.dropout, self.component_count = scale, dropout, 0

    def grow(self, count: int) -> None:
        self.keys.grow(count - 1)
        self.biases.grow(count - 1)
        self.component_count += count

    def forward(self, query: Tensor) -> Tensor:
        hidden = _compute_hidden(*self.get_arguments(-1), query)
        weights = self.scale * F.pad(hidden, (0, 1), value=1.0)
        return F.pad(weights, (self.component_count - weights.shape[1], 0)).unsqueeze(1)

    def get_arguments(self, group: int) -> tuple[Tensor, Tensor, float]:
        """Return the keys and biases of `group`, and the current mode's dropout probability."""
        return self.keys.groups[group], self.biases.groups[group], self.dropout * self.training


class AdapterPrompts(Prompts):
    """A new adapter for each task that adapts, in every block. `forward` applies the newest."""

    def __init__(
        self, tower: Tower, *, adapter_width: int, adapter_scale: float, adapter_dropout: float
    ) -> None:
        super().__init__(tower)
        for block in range(len(tower.blocks)):
            self.add_pool(
                RectifiedRouter(tower.width, scale=adapter_scale, dropout=adapter_dropout),
                blocks=[block],
                size=adapter_width + 1,
                per_task=True,
                location="mlp",
                start=zeros,
            )

    @property
    def reads_query(self) -> bool:
        return False

    def forward(self, query: Tensor) -> Insertions:
        return super().forward(query) if self._uses_pools else self.build_adapters(-1)

    def build_adapters(self, group: int) -> Insertions:
        """Return the adapters of index `group`, whose cost does not grow with the pools."""
        insertions: dict[int, Insertion] = {}
        for block, pool in enumerate(self.list_pools()):
            if not pool.is_empty:
                router = cast(RectifiedRouter, pool.router)
                arguments = (
                    pool.components.groups[group],
                    router.scale,
                    *router.get_arguments(group),
                )
                insertions[block] = Adapter("mlp", partial(_adapt_tokens, *arguments))
        return insertions


def _compute_hidden(keys: Tensor, biases: Tensor, dropout: float, tokens: Tensor) -> Tensor:
    hidden = F.linear(tokens, keys.to(tokens.dtype), biases[:, 0].to(tokens.dtype)).relu()
    return F.dropout(hidden, dropout) if dropout else hidden


def _adapt_tokens(
    components: Tensor, scale: float, keys: Tensor, biases: Tensor, dropout: float, tokens: Tensor
) -> Tensor:
    hidden = _compute_hidden(keys, biases, dropout, tokens)
    scaled = (scale * components).to(hidden.dtype)
    return F.linear(hidden, scaled[:-1].T, scaled[-1])
