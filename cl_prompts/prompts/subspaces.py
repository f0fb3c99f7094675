"""The eigendecomposition that subspace methods use between tasks."""

import torch
from torch import Tensor


def compute_principal_axes(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Decompose the positive semi-definite `moments` [..., width, width].

    Returns:
        The eigenvalues [..., width] in descending order, and the eigenvectors as columns. The
        largest entry of each is positive, so that the sign does not depend on the device.
    """
    values, axes = torch.linalg.eigh(moments)
    signs = axes.gather(-2, axes.abs().argmax(dim=-2, keepdim=True)).sign()
    return values.flip(-1).clamp_min(0), (axes * signs).flip(-1)
