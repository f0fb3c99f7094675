"""Products with frozen weights in 8 bits, through oneDNN on an x86 CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_MAX_INPUT = 126  # with 127, rounding in bf16 could overflow
# Without VNNI, oneDNN adds pairs of products in 16 bits, which larger weights would saturate.
# The limit is the same on every CPU, so that a saved model's predictions are.
_MAX_WEIGHT = 63
_ZERO_POINT = 128  # the fast kernel takes only uint8 inputs
_IS_ENABLED = ContextVar("is_int8_enabled", default=False)


@contextmanager
def enable_int8(is_enabled: bool) -> Iterator[None]:
    """Quantize frozen layers in the passes that start here, and in their backward passes."""
    if torch.compiler.is_compiling():  # a graph has no oneDNN layers, and cannot set a variable
        yield
        return
    token = _IS_ENABLED.set(is_enabled)
    try:
        yield
    finally:
        _IS_ENABLED.reset(token)


def is_int8_enabled() -> bool:
    """Return the argument of the innermost `enable_int8`."""
    return _IS_ENABLED.get()


class QuantizedWeight:
    """A weight [out, in]. The forward and backward layouts are each packed on first use.

    Each input token has its own scale, so no image changes another's result.
    """

    def __init__(self, weight: Tensor, row_count_hint: int) -> None:
        self.weight, self._row_count_hint = weight, row_count_hint
        self._layouts: dict[bool, tuple[Tensor, Tensor, Tensor]] = {}

    def multiply(self, rows: Tensor, bias: Tensor | None, backward: bool = False) -> Tensor:
        """Return `rows` times the transposed weight, or with `backward` the weight, plus `bias`."""
        if backward not in self._layouts:
            matrix = (self.weight.T if backward else self.weight).float()
            weight, scales = _quantize(matrix, _MAX_WEIGHT)
            shape = [self._row_count_hint, weight.shape[1]]
            layout = torch.ops.onednn.qlinear_prepack(weight, shape)
            self._layouts[backward] = layout, scales[:, 0], torch.zeros(len(weight)).long()
        signed, scales = _quantize(rows, _MAX_INPUT)
        unsigned = signed.view(torch.uint8).bitwise_xor_(_ZERO_POINT)
        operands = unsigned, 1.0, _ZERO_POINT, *self._layouts[backward], None
        product = torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, rows.dtype, "none", [], "")
        if bias is None:
            return product.mul_(scales)
        return torch.addcmul(bias, product, scales, out=product)


def _quantize(rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return int8 values [..., width] of at most `limit`, and their scales [..., 1]."""
    largest = torch.maximum(rows.amax(dim=-1, keepdim=True), -rows.amin(dim=-1, keepdim=True))
    scales = (largest / limit).clamp_min(torch.finfo(rows.dtype).tiny)
    return (rows / scales).round_().to(torch.int8).contiguous(), scales
