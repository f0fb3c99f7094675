"""How far a change of a layer's weights would move the features of earlier images.

For an update ΔW, the squared movement of a unit-length feature is about tr(ΔW M ΔWᵀ). M is the
second moment of the layer's input tokens, each weighted by its squared gradient, so a token or a
layer that barely reaches the features is free to change.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.prompts.low_rank import Factors
from cl_prompts.prompts.subspaces import compute_principal_axes
from cl_prompts.prompts.task import Layer, TaskData
from cl_prompts.utils.devices import choose_float64_device, convert_to_float64

_POWER_ITERATION_COUNT = 3
_LOSS_SCALE = 64.0  # keeps the gradients of single tokens above fp16's underflow


class Moment(NamedTuple):
    """The matrix `axes.mT @ axes + diag(residual)`. Both may have leading batch dimensions."""

    axes: Tensor  # [..., rank, width]
    residual: Tensor  # [..., width]

    @classmethod
    def truncate(cls, matrix: Tensor, rank: int) -> Self:
        """Keep the `rank` leading axes and the diagonal of a positive semi-definite `matrix`."""
        dense = matrix.to(choose_float64_device(matrix.device))
        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(len(dense), rank, generator=generator).to(dense.device)
        for _ in range(_POWER_ITERATION_COUNT):
            basis = torch.linalg.qr(dense @ basis).Q
        values, rotation = compute_principal_axes((basis.T @ dense @ basis).double())
        axes = (basis @ (rotation * values.sqrt()).float()).T
        residual = (dense.diagonal() - axes.square().sum(dim=0)).clamp_min(0)
        return cls(axes.to(matrix.device), residual.to(matrix.device))

    def to_dense(self) -> Tensor:
        """Return the matrix [..., width, width]."""
        return self.axes.mT @ self.axes + self.residual.diag_embed()

    def compute_gram(self, keys: Tensor) -> Tensor:
        """Return K M Kᵀ [..., count, count] for `keys` K [..., count, width]."""
        projected = keys @ self.axes.mT
        return projected @ projected.mT + (keys * self.residual.unsqueeze(-2)) @ keys.mT

    def compute_movement(self, update: Factors) -> Tensor:
        """Return tr(ΔW M ΔWᵀ) for the `update` ΔW, summed over the batch dimensions."""
        return (update.components @ update.components.mT * self.compute_gram(update.keys)).sum()

    def reduce_rank(self, update: Factors, rank: int) -> Factors:
        """Return the factors of `rank` whose difference from `update` has the least movement."""
        keys, components, *moment = (convert_to_float64(x.detach()) for x in (*update, *self))
        basis, triangle = torch.linalg.qr(components.T)
        keys = triangle @ keys
        leading = compute_principal_axes(Moment(*moment).compute_gram(keys))[1][:, :rank].T
        padding = 0, 0, 0, rank - len(leading)  # a layer may have fewer outputs than `rank`
        return Factors(*(F.pad(leading @ x, padding).to(update.keys) for x in (keys, basis.T)))


@torch.enable_grad()
def measure_moments(
    task: TaskData, output_widths: Mapping[Layer, int], max_image_count: int
) -> dict[Layer, Tensor]:
    """Return M [input width, input width] of each layer in `output_widths`, averaged over images.

    Each image's gradient is that of its unit-length feature along one random direction.
    """
    sums: dict[Layer, Tensor] = {}
    inputs: dict[Layer, Tensor] = {}
    offsets: dict[Layer, Tensor] = {}
    generator, image_count = torch.Generator().manual_seed(0), 0

    def add_offset(layer: Layer, tokens: Tensor) -> Tensor:
        inputs[layer] = tokens.detach()
        shape = *tokens.shape[:2], output_widths[layer]
        offsets[layer] = tokens.new_zeros(shape, requires_grad=True)
        return offsets[layer]

    def add_batch(features: Tensor) -> None:
        nonlocal image_count
        image_count += len(features)
        # One draw for each image, so that the result does not depend on the batch size.
        directions = torch.stack([torch.randn(len(row), generator=generator) for row in features])
        total = (F.normalize(features, dim=1) * directions.to(features.device)).sum()
        gradients = torch.autograd.grad(_LOSS_SCALE * total, list(offsets.values()))
        for layer, gradient in zip(offsets, gradients, strict=True):
            weights = gradient.float().square().mean(dim=2, keepdim=True).sqrt() / _LOSS_SCALE
            rows = (weights.nan_to_num(0, 0, 0) * inputs[layer]).flatten(0, 1)
            sums[layer] = rows.T @ rows + sums.get(layer, 0)

    adapters = {layer: partial(add_offset, layer) for layer in output_widths}
    task.run_with_adapters(adapters, add_batch, max_image_count)
    return {layer: total / image_count for layer, total in sums.items()}
