"""The bases of heads that keep class statistics, and the nearest class mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.base import UNKNOWN_LOGIT, Head
from cl_prompts.heads.drift import Drift
from cl_prompts.heads.known import KnownScorer, build_cosine_scorer
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import convert_to_float64

# The assumed variance within a class, relative to the mean square of the class means.
_RELATIVE_VARIANCE = 0.3
# A head may hold features until its next fit, so this bounds their memory.
_MAX_UNFITTED_COUNT = 2**14


class StatisticsHead(Head, ABC):
    """Learns from sums over features, so it keeps no image and a class may recur.

    `update` only accumulates. `fit` runs once before the next `forward`, `state_dict` or `prepare`.
    """

    is_trainable = False
    counts: Tensor  # [classes]

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_class_buffer("counts", dtype=torch.long)
        self._unfitted_count = 0
        self.register_state_dict_pre_hook(_prepare_head)
        self.register_load_state_dict_pre_hook(_prepare_head)  # no held feature outlives a load

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        if self._unfitted_count > _MAX_UNFITTED_COUNT:
            self.prepare()
        self.add_classes(labels.cpu().unique().tolist())
        features = convert_to_float64(features.to(self.counts.device))
        labels, counts = labels.to(features.device), self.counts.to(features.device)
        counts = counts.index_add(0, labels, torch.ones_like(labels, dtype=counts.dtype))
        self.accumulate(features, labels, counts)
        self.counts.copy_(counts)
        self._unfitted_count += len(labels)

    def prepare(self) -> None:
        if self._unfitted_count:
            autocast = torch.autocast(self.counts.device.type, enabled=False)
            with torch.inference_mode(False), torch.no_grad(), autocast:
                self.fit()
            self._unfitted_count = 0

    def forward(self, features: Tensor) -> Tensor:
        self.prepare()
        return self.mask_unlearned(self.compute_logits(features))

    def mask_unlearned(self, logits: Tensor) -> Tensor:
        """Return `logits` [batch, classes] with `UNKNOWN_LOGIT` for the classes of no image."""
        return logits.masked_fill(self.counts == 0, UNKNOWN_LOGIT)

    def select_classes(self, labels: Sequence[int]) -> None:
        self.prepare()
        super().select_classes(labels)

    @abstractmethod
    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        """Add `features` [images, width] with `labels` [images] to the buffers.

        `features` are in float64. The arguments are on the head's device if that is CUDA, else on
        the CPU. `counts` [classes] includes these images, and `self.counts` does not yet.
        """

    def fit(self) -> None:
        """Compute what `compute_logits` reads from the accumulated statistics, if anything."""

    @abstractmethod
    def compute_logits(self, features: Tensor) -> Tensor:
        """Map `features` [batch, width] to [batch, classes]. `forward` masks unlearned classes."""


class MeansHead(StatisticsHead):
    """A statistics head that keeps each class's mean, and corrects it for drift."""

    means: Tensor  # [classes, width]

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_class_buffer("means", width)

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        self.merge_means(features, labels, counts)

    @torch.no_grad()
    def correct_drift(self, before: Tensor, after: Tensor) -> None:
        self.prepare()
        self.apply_drift(Drift.fit(convert_to_float64(before), convert_to_float64(after)))

    def apply_drift(self, drift: Drift) -> None:
        """Move the statistics by `drift`. The logits are valid again after the next `update`."""
        self.means.copy_(drift.map_points(self.means) * (self.counts > 0)[:, None])

    def estimate_task_cost(
        self, image_count: int, class_count: int, known_count: int, corrects_drift: bool
    ) -> Cost:
        drift_flops = corrects_drift * Drift.count_flops(image_count, self.width)
        return Cost(drift_flops + 10 * self.width**3)  # the latter for the known scorer

    def estimate_class_means(self, labels: Tensor, features: Tensor) -> Tensor:
        return self.means[labels]

    def merge_classes(self, source: int, target: int) -> None:
        """Learn the mean of `source` as `target`, once for each of its images.

        That is exact for the means, and for a scatter matrix that already has the deviations of
        `source` from its mean.
        """
        count, self.counts[source] = int(self.counts[source]), 0
        self.update(self.means[source].expand(count, -1), torch.full((count,), target))
        self.prepare()  # now, as the caller may have seeded the generator for it

    def pool_scatters(self) -> Tensor | None:
        """Return the scatter [width, width] of all images around their class's mean, if stored."""
        return None

    def build_known_scorer(self) -> KnownScorer:
        means, counts = self.means[self.counts > 0], self.counts[self.counts > 0]
        if (scatter := self.pool_scatters()) is None:
            variance = _RELATIVE_VARIANCE * float(means.square().mean()) or 1.0
            covariance = variance * convert_to_float64(torch.eye(self.width).to(means))
        else:
            covariance = shrink_covariance(
                convert_to_float64(scatter), count_degrees_of_freedom(counts)
            )
        return build_cosine_scorer(means, counts, covariance)

    def merge_means(
        self, features: Tensor, labels: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the means from the arguments of `accumulate`.

        Returns:
            Deviations [rows, width] whose outer products are the increase in their class's scatter
            matrix, and their labels [rows].
        """
        classes, indices = labels.unique(return_inverse=True)
        counts, old_counts = counts[classes, None], self.counts[classes, None].to(counts.device)
        old_means = convert_to_float64(self.means[classes])
        # On CUDA, `index_add_` of floats is not deterministic, and this is.
        new_sums = torch.zeros_like(old_means).index_put_((indices,), features, accumulate=True)
        new_counts = (counts - old_counts).double()
        new_means, new_fraction = new_sums / new_counts, new_counts / counts
        shift = new_means - old_means
        self.means[classes] = (old_means + new_fraction * shift).float().to(self.means.device)
        # Each image around the new images' mean, and that mean around the old one.
        between = (old_counts * new_fraction).sqrt() * shift
        return torch.cat([features - new_means[indices], between]), torch.cat([labels, classes])


class PooledScatterHead(MeansHead):
    """A head with one scatter matrix for all classes, which a subclass registers and updates."""

    scatter: Tensor  # [width, width], of all images around their class's mean

    def select_classes(self, labels: Sequence[int]) -> None:
        """The dropped classes' part of the scatter is unknown, so the covariance stays the same."""
        old_degrees = count_degrees_of_freedom(self.counts)
        super().select_classes(labels)
        self.scatter *= count_degrees_of_freedom(self.counts) / max(old_degrees, 1)

    def pool_scatters(self) -> Tensor:
        return self.scatter


class NearestMeanHead(MeansHead):
    """SimpleCIL's head (Zhou et al., 2023): a class's logit is the cosine with its mean."""

    def compute_logits(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features, dim=1), F.normalize(self.means, dim=1))


def _prepare_head(head: StatisticsHead, *hook_arguments: object) -> None:
    head.prepare()


def count_degrees_of_freedom(counts: Tensor) -> int:
    """Return those of a scatter matrix pooled over classes of `counts` [classes] images."""
    return int(counts.sum() - counts.count_nonzero())


def shrink_covariance(scatter: Tensor, degrees_of_freedom: int) -> Tensor:
    """Shrink the covariance towards a multiple of the identity, more so with fewer images."""
    width = len(scatter)
    identity = torch.eye(width, dtype=scatter.dtype, device=scatter.device)
    covariance = scatter / max(degrees_of_freedom, 1)
    variance = covariance.trace() / width
    if variance < 1e-6:  # one image per class, or copies of it: fall back to the nearest mean
        return identity
    shrinkage = width / (width + degrees_of_freedom)
    return (1 - shrinkage) * covariance + shrinkage * variance * identity
