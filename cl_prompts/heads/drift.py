"""An affine model of how training moved the features."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from cl_prompts.utils.devices import convert_to_float64

# Relative to the features' total variance. Directions that the images do not span stay fixed.
_PENALTY = 2.0


class Drift(NamedTuple):
    """Maps an old feature f to its estimated new value, `f @ matrix + offset`."""

    matrix: Tensor  # [width, width]
    offset: Tensor  # [width]

    @classmethod
    def fit(cls, before: Tensor, after: Tensor) -> Self:
        """Fit by ridge regression to some images' features [images, width] `before` and `after`."""
        change, centre = after - before, before.mean(dim=0)
        centred, mean_change = before - centre, change.mean(dim=0)
        is_dual = len(before) < before.shape[1]  # then a row for each image is the smaller system
        gram = centred @ centred.T if is_dual else centred.T @ centred
        gram.diagonal().add_(_PENALTY * gram.trace() / len(before) + 1e-9)
        if is_dual:
            slope = centred.T @ torch.linalg.solve(gram, change - mean_change)
        else:
            slope = torch.linalg.solve(gram, centred.T @ (change - mean_change))
        identity = torch.eye(len(slope), dtype=slope.dtype, device=slope.device)
        return cls(identity + slope, mean_change - centre @ slope)

    @staticmethod
    def count_flops(image_count: int, width: int) -> float:
        """Return the `Cost.flop_count` of `fit` and one `map_scatter`, in float64."""
        return 8 * (image_count + width) * width**2 + 8 * min(image_count, width) ** 2 * width

    def map_points(self, points: Tensor) -> Tensor:
        """Map `points` [count, width], keeping their dtype and device."""
        return (convert_to_float64(points) @ self.matrix + self.offset).to(points)

    def map_scatter(self, scatter: Tensor) -> Tensor:
        """Map a `scatter` [..., width, width] of differences, which `offset` does not affect."""
        return (self.matrix.T @ convert_to_float64(scatter) @ self.matrix).to(scatter)
