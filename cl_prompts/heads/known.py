"""Known scores, which are higher the more an image resembles a learned class."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.utils.devices import convert_to_float64

# Maps features [batch, width] and their logits [batch, classes] to scores [batch].
KnownScorer = Callable[[Tensor, Tensor], Tensor]


def get_top_logits(features: Tensor, logits: Tensor) -> Tensor:
    """The `KnownScorer` of a head that stores no class means."""
    return logits.amax(dim=1)


def build_cosine_scorer(means: Tensor, counts: Tensor, covariance: Tensor) -> KnownScorer:
    """Return a scorer of the largest cosine with any of `means` [classes, width], after whitening.

    The whitening is by the covariance of all images, so directions in which none varies weigh most.
    `counts` [classes] are the classes' sizes, and `covariance` [width, width] is that within a
    class, as `convert_to_float64` gives it.
    """
    points = convert_to_float64(means)
    # Not weighted, and 0 for one class, as a mean at the centre would have no direction.
    centre = points.mean(dim=0) * (len(points) > 1)
    points = points - centre
    weights = F.normalize(convert_to_float64(counts), p=1, dim=0)
    factor = torch.linalg.cholesky(covariance + (weights * points.T) @ points)
    whitening = torch.linalg.inv(factor)
    directions = F.normalize(points @ whitening.T, dim=1)
    centre, whitening, directions = (
        tensor.float().to(means.device) for tensor in (centre, whitening, directions)
    )

    def compute_scores(features: Tensor, logits: Tensor) -> Tensor:
        whitened = F.normalize(F.linear(features - centre, whitening), dim=1)
        return F.linear(whitened, directions).amax(dim=1)

    return compute_scores
