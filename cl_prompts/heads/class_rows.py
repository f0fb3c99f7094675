"""Batched operations on rows whose outer products sum to a class's scatter matrix."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cl_prompts.prompts.subspaces import compute_principal_axes

_MAX_BATCH_ELEMENTS = 2**22


def batch_by_class(
    rows: Tensor, labels: Tensor, added_row_count: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Group `rows` [count, width] by `labels` [count], which are read from their device once.

    Args:
        added_row_count: The rows that the caller allocates for each class, which limit a batch.

    Yields:
        Classes [batch] on the CPU, and their rows [batch, rows, width], padded with zeros.
    """
    labels = labels.cpu()
    classes, counts = labels.unique(return_counts=True)
    groups = rows[labels.argsort(stable=True)].split(counts.tolist())
    remaining = counts.argsort(descending=True, stable=True).tolist()
    while remaining:
        row_count = len(groups[remaining[0]]) + added_row_count
        size = max(1, _MAX_BATCH_ELEMENTS // (row_count * rows.shape[1]))
        batch, remaining = remaining[:size], remaining[size:]
        yield classes[batch], pad_sequence([groups[index] for index in batch], batch_first=True)


def add_class_scatters(scatters: Tensor, rows: Tensor, labels: Tensor) -> None:
    """Add the outer products of `rows` to `scatters` [classes, width, width], by `labels`."""
    for classes, batch in batch_by_class(rows, labels, rows.shape[1]):
        scatters[classes] += (batch.mT @ batch).float().to(scatters.device)


def compute_leading_rows(rows: Tensor, rank: int, whitener: Tensor | None = None) -> Tensor:
    """Return [batch, `rank`, width] whose scatter best approximates that of `rows`.

    The error is measured after any `whitener` [width, width], and the rows are in descending order.
    """
    if rows.shape[1] > rows.shape[2]:
        rows = torch.linalg.qr(rows, mode="r").R
    whitened = rows if whitener is None else rows @ whitener.T
    leading = compute_principal_axes(whitened @ whitened.mT)[1].mT[:, :rank] @ rows
    return F.pad(leading, (0, 0, 0, rank - leading.shape[1]))


def count_leading_rows_flops(row_count: float, width: int) -> float:
    """Return the `Cost.flop_count` of `compute_leading_rows` for one class, in float64."""
    size = min(row_count, width)
    return 4 * row_count * size * width + 20 * size**3 + 2000 * size**2
