"""The Mahalanobis distance to each class, as in FeCAM (Goswami et al., NeurIPS 2023)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.base import pad_rows
from cl_prompts.heads.class_rows import add_class_scatters
from cl_prompts.heads.drift import Drift
from cl_prompts.heads.known import KnownScorer
from cl_prompts.heads.statistics import MeansHead
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import choose_float64_device

_CLASS_BATCH_SIZE = 16
_MIN_SCATTER = 1e-9  # a trace below this is the rounding error of identical unit vectors


class MahalanobisHead(MeansHead):
    """A logit is minus the squared distance of the normalized features from the class's mean.

    The metric is the class's covariance plus its mean variance on the diagonal, as a correlation
    matrix. A class with no variance, such as one of one image, takes the pooled covariance.
    """

    scatters: Tensor  # [classes, width, width]
    whiteners: Tensor  # [classes, width, width], derived from `scatters` and not saved

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_class_buffer("scatters", width, width)
        self.register_buffer("whiteners", torch.zeros(1, width, width), persistent=False)
        self._changed_labels: set[int] = set()  # since the last fit
        self.register_load_state_dict_post_hook(_update_all_whiteners)

    def add_classes(self, labels: Sequence[int]) -> None:
        super().add_classes(labels)
        if len(self.whiteners) < len(self.scatters):
            self.whiteners = pad_rows(self.whiteners, len(self.scatters))

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        deviations, row_labels = self.merge_means(F.normalize(features, dim=1), labels, counts)
        add_class_scatters(self.scatters, deviations, row_labels)
        self._changed_labels.update(labels.tolist())

    def fit(self) -> None:
        self._update_whiteners(torch.tensor(sorted(self._changed_labels), dtype=torch.long))
        self._changed_labels = set()

    def estimate_task_cost(
        self, image_count: int, class_count: int, known_count: int, corrects_drift: bool
    ) -> Cost:
        matrix_count = 2 * class_count + 3 * corrects_drift * known_count
        row_count = 8 * image_count + image_count * known_count / 2 + 6 * matrix_count * self.width
        cost = super().estimate_task_cost(image_count, class_count, known_count, corrects_drift)
        return cost + Cost(row_count * self.width**2)

    def correct_drift(self, before: Tensor, after: Tensor) -> None:
        super().correct_drift(F.normalize(before, dim=1), F.normalize(after, dim=1))

    def apply_drift(self, drift: Drift) -> None:
        super().apply_drift(drift)
        for batch in self.scatters.split(_CLASS_BATCH_SIZE):
            batch.copy_(drift.map_scatter(batch))
        _update_all_whiteners(self)

    def estimate_class_means(self, labels: Tensor, features: Tensor) -> Tensor:
        return self.means[labels] * features.norm(dim=1).mean()

    def select_classes(self, labels: Sequence[int]) -> None:
        super().select_classes(labels)
        self.whiteners = self.whiteners[list(labels)]
        _update_all_whiteners(self)  # the pooled covariance has changed

    def merge_classes(self, source: int, target: int) -> None:
        """Pool the two Gaussians. `update` would normalize the mean of `source` again."""
        difference = self.means[source] - self.means[target]
        fraction = self.counts[source] / (self.counts[source] + self.counts[target])
        between = fraction * self.counts[target] * difference.outer(difference)
        self.scatters[target] += self.scatters[source] + between
        self.means[target] += fraction * difference
        self.counts[target] += self.counts[source]

    def pool_scatters(self) -> Tensor:
        return self.scatters.sum(dim=0)

    def build_known_scorer(self) -> KnownScorer:
        scorer = super().build_known_scorer()
        return lambda features, logits: scorer(F.normalize(features, dim=1), logits)

    def compute_logits(self, features: Tensor) -> Tensor:
        deviations = F.normalize(features, dim=1) - self.means[:, None]  # [classes, batch, width]
        return -(deviations @ self.whiteners.mT).square().sum(dim=2).T

    @torch.no_grad()
    def _update_whiteners(self, labels: Tensor) -> None:
        """Factorize the classes `labels`, and all that take the pooled covariance."""
        device = choose_float64_device(self.scatters.device)
        is_pooled = self.scatters.diagonal(dim1=1, dim2=2).sum(dim=1).cpu() < _MIN_SCATTER
        for batch in labels[~is_pooled[labels]].split(_CLASS_BATCH_SIZE):
            whiteners = _compute_whiteners(self.scatters[batch].to(device))
            self.whiteners[batch] = whiteners.to(self.whiteners.device)
        if is_pooled.any():
            pooled = torch.eye(self.width) if is_pooled.all() else self.scatters.sum(dim=0)
            whiteners = _compute_whiteners(pooled[None].to(device))
            self.whiteners[is_pooled.nonzero()[:, 0]] = whiteners.to(self.whiteners.device)


def _update_all_whiteners(head: MahalanobisHead, *hook_arguments: object) -> None:
    head._update_whiteners(torch.arange(len(head.scatters)))


def _compute_whiteners(scatters: Tensor) -> Tensor:
    """Return W [classes, width, width] such that WᵀW is the inverse of each correlation matrix."""
    matrices = scatters.double()  # their scale cancels, so the image counts are not needed
    variances = matrices.diagonal(dim1=1, dim2=2)
    variances += variances.mean(dim=1, keepdim=True)
    factors = torch.linalg.cholesky(matrices)
    deviations = torch.diag_embed(variances.sqrt())
    return torch.linalg.solve_triangular(factors, deviations, upper=False).float()
