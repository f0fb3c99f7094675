"""Linear discriminant analysis from running class statistics."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.drift import Drift
from cl_prompts.heads.statistics import (
    PooledScatterHead,
    count_degrees_of_freedom,
    shrink_covariance,
)
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import convert_to_float64


class LdaHead(PooledScatterHead):
    """Class means and one shared covariance, with equal priors."""

    weight: Tensor  # [classes, width]
    bias: Tensor  # [classes]

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_buffer("scatter", torch.zeros(width, width))
        self.register_class_buffer("weight", width)
        self.register_class_buffer("bias")

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        self.add_deviations(*self.merge_means(features, labels, counts))

    def add_deviations(self, deviations: Tensor, labels: Tensor) -> None:
        """Add the outer products of `deviations` [rows, width], of the classes `labels` [rows]."""
        scatter = convert_to_float64(self.scatter).addmm_(deviations.T, deviations)
        self.scatter.copy_(scatter.float())

    def fit(self) -> None:
        self.fit_linear()

    def fit_linear(self) -> Tensor:
        """Set `weight` and `bias`, and return the Cholesky factor of the shared covariance."""
        means, scatter = convert_to_float64(self.means), convert_to_float64(self.scatter)
        covariance = shrink_covariance(scatter, count_degrees_of_freedom(self.counts))
        factor = torch.linalg.cholesky(covariance)
        weight = torch.cholesky_solve(means.T, factor).T
        self.weight.copy_(weight.float())
        self.bias.copy_((weight * means).sum(dim=1).float() / -2)
        return factor

    def estimate_task_cost(
        self, image_count: int, class_count: int, known_count: int, corrects_drift: bool
    ) -> Cost:
        cost = super().estimate_task_cost(image_count, class_count, known_count, corrects_drift)
        return cost + Cost(8 * self.width**2 * (image_count + known_count + self.width))

    def apply_drift(self, drift: Drift) -> None:
        super().apply_drift(drift)
        self.scatter.copy_(drift.map_scatter(self.scatter))

    def compute_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)
