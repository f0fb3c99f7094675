"""k-means of several groups of features at once, on their device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_MAX_ITERATION_COUNT = 100


class Clusters(NamedTuple):
    """Diagonal Gaussians. An empty cluster has only zeros."""

    means: Tensor  # [groups, clusters, width]
    variances: Tensor  # [groups, clusters, width]
    counts: Tensor  # [groups, clusters], as floats


@torch.no_grad()
def cluster_features(
    groups: Sequence[Tensor], cluster_count: int, earlier: Clusters | None = None
) -> Clusters:
    """Divide each of `groups` [images, width] into `cluster_count` clusters.

    The result depends only on the arguments. Each of the `earlier` clusters of a group joins one
    new cluster as a whole.
    """
    points = pad_sequence(list(groups), batch_first=True)
    weights = pad_sequence([each.new_ones(len(each)) for each in groups], batch_first=True)
    if earlier is not None:
        points = torch.cat([earlier.means, points], dim=1)
        weights = torch.cat([earlier.counts, weights], dim=1)
    means, indices = _seed_means(points, weights, cluster_count), torch.arange(cluster_count)
    indices, previous = indices.to(points.device), None
    is_empty = torch.zeros_like(means[..., 0], dtype=torch.bool)
    for _ in range(_MAX_ITERATION_COUNT):
        distances = means.square().sum(dim=2)[:, None] - 2 * points @ means.mT
        nearest = distances.masked_fill(is_empty[:, None], torch.inf).argmin(dim=2)
        members = (nearest[:, None] == indices[:, None]) * weights[:, None]
        counts = members.sum(dim=2)
        fractions, is_empty = members / counts.clamp_min(1)[..., None], counts == 0
        means = fractions @ points
        if previous is not None and torch.equal(nearest, previous):
            break
        previous = nearest
    squares = (points - means.take_along_dim(nearest[..., None], dim=1)).square()
    if earlier is not None:
        squares[:, : earlier.counts.shape[1]] += earlier.variances
    return Clusters(means, fractions @ squares, counts)


def _seed_means(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Select [groups, `count`, width] of `points` by k-means++, with a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    # The largest of weight / Exp(1) is a draw in proportion to the weights.
    noise = torch.empty(count, *weights.shape).exponential_(generator=generator).clamp_min(1e-12)
    means: list[Tensor] = []
    distances = torch.ones_like(weights)
    for draw in noise.to(points.device):
        scores = (weights * distances / draw).masked_fill(weights == 0, -1)
        mean = points.take_along_dim(scores.argmax(dim=1)[:, None, None], dim=1)
        squares = (points - mean).square().sum(dim=2)
        distances = torch.minimum(distances, squares) if means else squares
        means.append(mean)
    return torch.cat(means, dim=1)
