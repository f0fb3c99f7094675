"""HiDe-Prompt's retraining of a classifier on samples around each class's centroids."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.prompts.clustering import Clusters

CENTROID_COUNT = 10
ALIGNMENT_EPOCH_COUNT = 30
_LEARNING_RATE = 0.005
_VARIANCE_FLOOR = 1e-4


@torch.enable_grad()
def align_classifier(
    classify: Callable[[Tensor], Tensor],
    parameters: Sequence[Tensor],
    clusters: Clusters,
    batch_size: int,
    step_count: int,
) -> None:
    """Train the `parameters` of `classify`, whose class c is the group c of `clusters`.

    Each epoch has `step_count` batches. Their samples are of uniformly drawn clusters, among those
    of several images unless a class has none.
    """
    counts = clusters.counts.cpu()
    is_sampled = counts >= counts.amax(dim=1, keepdim=True).clamp(1, 2)
    candidates, device = is_sampled.flatten().nonzero()[:, 0], clusters.means.device
    means = clusters.means.flatten(0, 1)
    deviations = (clusters.variances.flatten(0, 1) + _VARIANCE_FLOOR).sqrt()
    optimizer = torch.optim.SGD(parameters, _LEARNING_RATE, momentum=0.9, weight_decay=5e-4)
    for epoch in range(ALIGNMENT_EPOCH_COUNT):
        factor = (1 + math.cos(math.pi * epoch / ALIGNMENT_EPOCH_COUNT)) / 2
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * factor
        # Drawn on the CPU, so that a seed gives the same samples on any device.
        indices = candidates[torch.randint(len(candidates), (step_count, batch_size))].to(device)
        noise = torch.randn(step_count, batch_size, means.shape[1]).to(device)
        samples = noise.mul_(deviations[indices]).add_(means[indices])
        for batch, labels in zip(samples, indices // counts.shape[1], strict=True):
            optimizer.zero_grad()
            F.cross_entropy(classify(batch), labels).backward()
            optimizer.step()
