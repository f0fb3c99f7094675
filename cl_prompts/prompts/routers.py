"""Routers, which map a query to weights over a pool's components."""

from abc import ABC, abstractmethod
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_prompts.prompts.initializers import Initializer, kaiming_uniform
from cl_prompts.prompts.parameters import GrowingRows
from cl_prompts.settings.types import KeyLoss
from cl_prompts.utils.errors import build_unknown_name_error


class Router(nn.Module, ABC):
    """Weights the components of one `ComponentPool`."""

    reads_query = True  # if no router does, the query pass is skipped and the query has width 0

    @abstractmethod
    def grow(self, count: int) -> None:
        """Add the parameters for `count` more components."""

    @abstractmethod
    def forward(self, query: Tensor) -> Tensor:
        """Map each row of `query` [batch, width] to its weights [batch, slots, components]."""

    def loss(self, queries: Tensor) -> Tensor | float:
        """Return the router's term of a step's loss, from all its `queries` [batch, width]."""
        return 0.0


class ConstantRouter(Router):
    """Selects the newest component for every image."""

    reads_query = False

    def __init__(self) -> None:
        super().__init__()
        self.component_count = 0

    def grow(self, count: int) -> None:
        self.component_count += count

    def forward(self, query: Tensor) -> Tensor:
        """Return a batch of 1, so that the prompt is projected once for all images."""
        return F.pad(query.new_ones(1, 1, 1), (self.component_count - 1, 0))


class LinearRouter(Router):
    """LoRA's matrix A: weight j is ⟨query, key_j⟩. `start` initializes new keys."""

    def __init__(self, width: int, start: Initializer = kaiming_uniform) -> None:
        super().__init__()
        self.keys = GrowingRows(width, start)

    def grow(self, count: int) -> None:
        self.keys.grow(count)

    def get_keys(self) -> Tensor:
        """Return the matrix [components, width] that `forward` applies."""
        return self.keys()

    def forward(self, query: Tensor) -> Tensor:
        return F.linear(query, self.get_keys()).unsqueeze(1)


class AttendedCosineRouter(Router):
    """CODA-Prompt's router: weight j is cos(query ⊙ attention_j, key_j), with no softmax."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys = GrowingRows(width)
        self.attention = GrowingRows(width)

    def grow(self, count: int) -> None:
        self.keys.grow(count)
        self.attention.grow(count)

    def forward(self, query: Tensor) -> Tensor:
        attention = self.attention()
        # Two products give the cosines without a [batch, components, width] tensor.
        dots = query @ (attention * F.normalize(self.keys(), dim=1)).T
        squared_norms = query.square() @ attention.square().T
        return (dots / squared_norms.clamp_min(1e-24).sqrt()).unsqueeze(1)


class TopKeysRouter(Router):
    """L2P's router: a slot for each of the `slots` keys nearest to the query by cosine.

    Selection has no gradient, so the keys learn from `loss` alone: `weight` × (1 - cosine), summed
    over an image's keys. `reduction` is the batch's "mean" or "sum", or "pairs": the sum over
    every image with the keys of every image.
    """

    def __init__(
        self, width: int, *, slots: int, start: Initializer, weight: float, reduction: KeyLoss
    ) -> None:
        super().__init__()
        if reduction not in get_args(KeyLoss):
            raise build_unknown_name_error("key_loss", reduction, get_args(KeyLoss))
        self.keys = GrowingRows(width, start)
        self.slots = slots
        self.weight = weight
        self.reduction = reduction

    def grow(self, count: int) -> None:
        self.keys.grow(count)

    @torch.no_grad()
    def forward(self, query: Tensor) -> Tensor:
        cosines = self._compute_cosines(query)
        weights = cosines.new_zeros(query.shape[0], self.slots, cosines.shape[1])
        return weights.scatter_(2, self._select_indices(cosines)[..., None], 1.0)

    def loss(self, queries: Tensor) -> Tensor:
        selected = self(queries).sum(dim=1)
        if self.reduction == "pairs":
            selected = selected.sum(dim=0)
        total = self.weight * (selected * (1 - self._compute_cosines(queries))).sum()
        return total / len(queries) if self.reduction == "mean" else total

    def _select_indices(self, cosines: Tensor) -> Tensor:
        """Map `cosines` [batch, components] to indices [batch, slots]."""
        return cosines.topk(self.slots, dim=1).indices

    def _compute_cosines(self, query: Tensor) -> Tensor:
        return F.normalize(query, dim=1) @ F.normalize(self.keys(), dim=1).T


class TaskKeyRouter(TopKeysRouter):
    """DualPrompt's router: the newest key in training, and the nearest one in evaluation."""

    def __init__(
        self, width: int, *, start: Initializer, weight: float, reduction: KeyLoss
    ) -> None:
        super().__init__(width, slots=1, start=start, weight=weight, reduction=reduction)

    def _select_indices(self, cosines: Tensor) -> Tensor:
        nearest = super()._select_indices(cosines)
        return torch.full_like(nearest, cosines.shape[1] - 1) if self.training else nearest
