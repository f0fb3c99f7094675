"""The aligned classifier of HiDe-Prompt (Wang et al., NeurIPS 2023)."""

from typing import Self, cast

import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.base import Head
from cl_prompts.heads.linear import LinearHead
from cl_prompts.heads.statistics import StatisticsHead
from cl_prompts.prompts import Prompts
from cl_prompts.prompts.alignment import ALIGNMENT_EPOCH_COUNT, CENTROID_COUNT, align_classifier
from cl_prompts.prompts.clustering import Clusters, cluster_features
from cl_prompts.settings import HeadSettings
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.errors import UserError

_BATCH_SIZE = 120


class CentroidHead(StatisticsHead):
    """A linear layer, retrained after each task on samples around every class's centroids.

    The task's classes start from the rows of `linear`, and the others from their aligned rows.
    """

    needs_training_head = True
    means: Tensor  # [classes, centroids, width]
    variances: Tensor  # [classes, centroids, width]
    cluster_counts: Tensor  # [classes, centroids]
    weight: Tensor  # [classes, width]
    bias: Tensor  # [classes]

    def __init__(self, linear: LinearHead) -> None:
        super().__init__(linear.width)
        self._linear = (linear,)  # in a tuple, so that it is not saved twice
        self.register_class_buffer("means", CENTROID_COUNT, linear.width)
        self.register_class_buffer("variances", CENTROID_COUNT, linear.width)
        self.register_class_buffer("cluster_counts", CENTROID_COUNT)
        self.register_class_buffer("weight", linear.width)
        self.register_class_buffer("bias")

    @classmethod
    def build(cls, prompts: Prompts, settings: HeadSettings, training_head: Head | None) -> Self:
        if settings.cosine_scale is not None:
            raise UserError(f"head=centroids needs cosine_scale=none, got {settings.cosine_scale}.")
        return cls(cast(LinearHead, training_head))

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        labels, (linear,) = labels.cpu(), self._linear
        classes, sizes = labels.unique(return_counts=True)
        rows = features[labels.argsort(stable=True)].float().to(self.means.device)
        groups = rows.split(sizes.tolist())
        is_old = self.counts.cpu() > 0
        earlier = self._get_clusters(classes) if is_old[classes].any() else None
        clusters = cluster_features(groups, CENTROID_COUNT, earlier)
        self.means[classes], self.variances[classes], self.cluster_counts[classes] = clusters
        self.weight[classes], self.bias[classes] = linear.weight[classes], linear.bias[classes]
        if old_count := int(is_old.sum()):  # the first task's rows were trained together already
            known = counts.nonzero()[:, 0]
            layer = [self.weight[known].requires_grad_(), self.bias[known].requires_grad_()]
            clusters = self._get_clusters(known)
            align_classifier(lambda x: F.linear(x, *layer), layer, clusters, _BATCH_SIZE, old_count)
            self.weight[known], self.bias[known] = layer

    def estimate_task_cost(
        self, image_count: int, class_count: int, known_count: int, corrects_drift: bool
    ) -> Cost:
        step_count = 2 * ALIGNMENT_EPOCH_COUNT * (known_count - class_count)  # two alignments
        return Cost(step_count * _BATCH_SIZE * self.width * (4 * known_count + 500), step_count)

    def estimate_class_means(self, labels: Tensor, features: Tensor) -> Tensor:
        means, _, counts = self._get_clusters(labels)
        return (F.normalize(counts, p=1, dim=1)[..., None] * means).sum(dim=1)

    def compute_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def _get_clusters(self, labels: Tensor) -> Clusters:
        return Clusters(self.means[labels], self.variances[labels], self.cluster_counts[labels])
