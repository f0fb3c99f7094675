"""Quadratic discriminant analysis, with a few axes of each class added to the shared covariance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.class_rows import (
    batch_by_class,
    compute_leading_rows,
    count_leading_rows_flops,
)
from cl_prompts.heads.drift import Drift
from cl_prompts.heads.lda import LdaHead
from cl_prompts.heads.statistics import count_degrees_of_freedom
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import convert_to_float64

AXIS_COUNT = 16
# With as many axes as images, the stored factors would span each image's own feature.
_IMAGES_PER_AXIS = 3
_MAX_CLASS_WEIGHT = 0.25


class QdaHead(LdaHead):
    """A class's covariance is `LdaHead`'s, plus the leading axes of the class's own scatter.

    Those are weighted by 1 / (width + 4 × images), so a class of few images stays linear. The
    error of such a class's mean adds to every distance from it, which its bias compensates.
    """

    axes: Tensor  # [classes, axes, width]; axesᵀ axes approximates a class's scatter
    filters: Tensor  # as `axes`; filtersᵀ filters is what a class's precision matrix loses

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_class_buffer("axes", AXIS_COUNT, width)
        self.register_class_buffer("filters", AXIS_COUNT, width)
        self._pending: list[tuple[Tensor, Tensor]] = []  # rows for `axes`, with their labels

    def add_deviations(self, deviations: Tensor, labels: Tensor) -> None:
        super().add_deviations(deviations, labels)
        self._pending.append((deviations, labels))

    def fit(self) -> None:
        factor = self.fit_linear()
        identity = torch.eye(self.width, dtype=factor.dtype, device=factor.device)
        whitener = torch.linalg.solve_triangular(factor, identity, upper=False)
        counts = convert_to_float64(self.counts)
        self._update_axes(whitener, counts)
        weights = 1 / (self.width + counts / _MAX_CLASS_WEIGHT)
        whitened = weights.sqrt()[:, None, None] * convert_to_float64(self.axes) @ whitener.T
        # By Woodbury's identity, only a matrix [axes, axes] is factorized for each class.
        products = whitened @ whitened.mT
        products.diagonal(dim1=1, dim2=2).add_(1)
        factors = torch.linalg.cholesky(products)
        filters = torch.linalg.solve_triangular(factors, whitened @ whitener, upper=False)
        self.filters.copy_(filters.float())
        log_volumes = factors.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        total_distance = (whitener @ convert_to_float64(self.scatter) * whitener).sum()
        mean_distance = total_distance / max(count_degrees_of_freedom(self.counts), 1)
        self.bias += (mean_distance / (2 * (counts + 1)) - log_volumes).float().to(self.bias.device)

    def estimate_task_cost(
        self, image_count: int, class_count: int, known_count: int, corrects_drift: bool
    ) -> Cost:
        row_count = image_count + AXIS_COUNT * (class_count + 2 * known_count) + 2 * self.width
        axis_flops = count_leading_rows_flops(image_count / class_count + AXIS_COUNT, self.width)
        cost = super().estimate_task_cost(image_count, class_count, known_count, corrects_drift)
        return cost + Cost(8 * row_count * self.width**2 + 2 * class_count * axis_flops)

    def apply_drift(self, drift: Drift) -> None:
        super().apply_drift(drift)
        self.axes.copy_((convert_to_float64(self.axes) @ drift.matrix).float())

    def merge_classes(self, source: int, target: int) -> None:
        self.prepare()
        rows = convert_to_float64(self.axes[source])
        self._pending.append((rows, torch.full((AXIS_COUNT,), target, device=rows.device)))
        super().merge_classes(source, target)

    def build_linear_approximation(self) -> LdaHead:
        """Return the `LdaHead` of the same images."""
        head = LdaHead(self.width).to(self.means.device)
        head.add_classes([len(self.counts) - 1])
        head.load_state_dict(self.state_dict(), strict=False)
        head.fit()
        return head

    def compute_logits(self, features: Tensor) -> Tensor:
        offsets = (self.filters * self.means[:, None]).sum(dim=2).flatten()
        responses = F.linear(features, self.filters.flatten(0, 1), -offsets)
        gains = responses.unflatten(1, (-1, AXIS_COUNT)).square().sum(dim=2) / 2
        return super().compute_logits(features) + gains

    def _update_axes(self, whitener: Tensor, counts: Tensor) -> None:
        """Add the pending rows to their classes of `counts` images, and keep the leading axes."""
        rows, labels = map(torch.cat, zip(*self._pending, strict=True))
        axis_numbers = torch.arange(1, AXIS_COUNT + 1, device=counts.device)
        is_kept = _IMAGES_PER_AXIS * axis_numbers <= counts[:, None]
        for classes, batch in batch_by_class(rows, labels, AXIS_COUNT):
            stacked = torch.cat([convert_to_float64(self.axes[classes]), batch], dim=1)
            axes = compute_leading_rows(stacked, AXIS_COUNT, whitener) * is_kept[classes, :, None]
            self.axes[classes] = axes.float().to(self.axes.device)
        self._pending = []
