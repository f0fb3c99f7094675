"""Initial values of new rows. They are named after their distribution, as in `torch.nn.init`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# Maps a row count and the earlier rows [rows, width] to new rows [count, width].
Initializer = Callable[[int, Tensor], Tensor]


def orthonormal(count: int, earlier: Tensor) -> Tensor:
    """Return unit rows, orthogonal to each other and to as many of the latest rows as fit."""
    width = earlier.shape[1]
    if count > width:
        first = orthonormal(width, earlier)
        return torch.cat([first, orthonormal(count - width, first)])
    avoided = earlier[max(0, len(earlier) + count - width) :]
    # Trained rows are no longer orthogonal, so Gram-Schmidt against them would be inexact.
    basis, triangle = torch.linalg.qr(torch.cat([avoided, torch.randn(count, width)]).T)
    return (basis * triangle.diagonal().sign())[:, -count:].T.contiguous()


def zeros(count: int, earlier: Tensor) -> Tensor:
    """Return rows of zeros, with which growing a pool changes no output."""
    return torch.zeros(count, earlier.shape[1])


def kaiming_uniform(count: int, earlier: Tensor) -> Tensor:
    """Return rows as `nn.Linear` draws them: uniform within ±1 / √width."""
    bound = earlier.shape[1] ** -0.5
    return _draw_uniform(-bound, bound, count, earlier)


# These return partials, not lambdas, so that users can pickle their model.
def normal(std: float) -> Initializer:
    """Return an initializer that draws from a Gaussian with mean 0 and this `std`."""
    return partial(_draw_normal, std)


def uniform(low: float, high: float) -> Initializer:
    """Return an initializer that draws uniformly between `low` and `high`."""
    return partial(_draw_uniform, low, high)


def copied(first: Initializer) -> Initializer:
    """Return an initializer that copies the previous group, and uses `first` for the first."""
    return partial(_copy_previous_group, first)


def _draw_normal(std: float, count: int, earlier: Tensor) -> Tensor:
    return std * torch.randn(count, earlier.shape[1])


def _draw_uniform(low: float, high: float, count: int, earlier: Tensor) -> Tensor:
    return torch.empty(count, earlier.shape[1]).uniform_(low, high)


def _copy_previous_group(first: Initializer, count: int, earlier: Tensor) -> Tensor:
    return earlier[-count:].clone() if len(earlier) else first(count, earlier)
