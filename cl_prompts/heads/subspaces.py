"""Class means under every task's adapter, as in EASE (Zhou et al., CVPR 2024)."""

from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.base import Head, ImageEncoder
from cl_prompts.heads.statistics import StatisticsHead
from cl_prompts.prompts import Prompts
from cl_prompts.prompts.adapters import AdapterPrompts
from cl_prompts.settings import HeadSettings
from cl_prompts.utils.devices import convert_to_float64
from cl_prompts.utils.errors import UserError

_OTHER_ADAPTERS_WEIGHT = 0.1


class SubspaceHead(StatisticsHead):
    """Sums, over the adapters, the cosine of an image's features with the class's mean.

    The adapter that was trained on a class has weight 1, and the others share 0.1. A class has no
    image under later adapters, so its means there are estimated from similar, later classes.
    """

    means: Tensor  # [classes, adapters, width]
    image_counts: Tensor  # [classes, adapters], 0 where the mean is estimated
    is_trained: Tensor  # [classes, adapters], whether the adapter's task had the class

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_class_buffer("means", 1, width)
        self.register_class_buffer("image_counts", 1, dtype=torch.long)
        self.register_class_buffer("is_trained", 1, dtype=torch.bool)

    @classmethod
    def build(cls, prompts: Prompts, settings: HeadSettings, training_head: Head | None) -> Self:
        if not isinstance(prompts, AdapterPrompts):
            raise UserError("head=subspaces needs a method with adapters, such as ease.")
        return cls(prompts.width)

    def start_task(self, adapted_count: int) -> None:
        padding = 0, adapted_count - self.means.shape[1]
        self.means = F.pad(self.means, (0, 0, *padding))
        self.image_counts = F.pad(self.image_counts, padding)
        self.is_trained = F.pad(self.is_trained, padding)

    @property
    def feature_width(self) -> int:
        return self.means.shape[1] * self.width

    def extend_features(
        self, features: Tensor, query: Tensor, prompts: Prompts, encode: ImageEncoder
    ) -> Tensor:
        """Return the features under every adapter, oldest first."""
        adapters = map(cast(AdapterPrompts, prompts).build_adapters, range(self.means.shape[1] - 1))
        return torch.cat([*map(encode, adapters), features], dim=1)

    def count_added_passes(self, adapted_count: int) -> int:
        return max(0, adapted_count - 1)

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        old_counts = self.image_counts.to(counts.device)
        sums = convert_to_float64(self.means) * old_counts[..., None]
        sums.index_put_((labels,), features.unflatten(1, (-1, self.width)), accumulate=True)
        image_counts = old_counts + (counts - self.counts.to(counts.device))[:, None]
        means = sums / image_counts.clamp_min(1)[..., None]
        self.is_trained[labels.unique(), -1] = True
        _estimate_missing_means(means, image_counts > 0)
        self.means.copy_(means.float())
        self.image_counts.copy_(image_counts)

    def compute_logits(self, features: Tensor) -> Tensor:
        trained = self.is_trained.float()
        weights = F.normalize(trained, p=1, dim=1)
        weights = weights + _OTHER_ADAPTERS_WEIGHT * F.normalize(1 - trained, p=1, dim=1)
        rows = weights[..., None] * F.normalize(self.means, dim=2)
        features = F.normalize(features.unflatten(1, (-1, self.width)), dim=2)
        return F.linear(features.flatten(1), rows.flatten(1))


def _estimate_missing_means(means: Tensor, is_measured: Tensor) -> None:
    """Fill `means` [classes, adapters, width] where not `is_measured` [classes, adapters].

    An estimate mixes the classes that are measured under that adapter, by the softmax of their
    cosine with the class under its own last adapter.
    """
    last_adapters, unit_means = is_measured.sum(dim=1) - 1, F.normalize(means, dim=2)
    for own in range(means.shape[1] - 1):
        is_own = last_adapters == own
        cosines = unit_means[is_own, own] @ unit_means[:, own].T
        for later in range(own + 1, means.shape[1]):
            is_source = is_measured[:, later]
            means[is_own, later] = cosines[:, is_source].softmax(dim=1) @ means[is_source, later]
