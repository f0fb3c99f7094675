"""Frozen linear layers on an x86 CPU, with weights packed once for oneDNN's kernels."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cl_prompts.backbones.insertions import Adapter, add_adapters
from cl_prompts.backbones.kernels.int8 import QuantizedWeight, is_int8_enabled
from cl_prompts.settings.types import LayerSite

_ROW_COUNT_HINT = 1576  # for the layout; any row count works
_MIN_PRODUCT_COUNT = 2**22  # below this, the call costs more than the layout saves


class _PackedWeight:
    """A weight [out, in]. The forward and backward layouts are each packed on first use."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.version = weight, weight._version
        self._layouts: dict[bool, Tensor] = {}
        self.quantized = QuantizedWeight(weight, _ROW_COUNT_HINT)

    def multiply(
        self, rows: Tensor, bias: Tensor | None, backward: bool = False, gelu: str | None = None
    ) -> Tensor:
        if backward not in self._layouts:
            weight = (self.weight.T if backward else self.weight).contiguous()
            layout = torch.ops.mkldnn._reorder_linear_weight(weight, _ROW_COUNT_HINT)
            self._layouts[backward] = layout
        activation = "gelu" if gelu else "none"
        return torch.ops.mkldnn._linear_pointwise(
            rows.contiguous(), self._layouts[backward], bias, activation, [], gelu or ""
        )


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Any, bias: Tensor | None, backward: bool) -> Tensor:
        ctx.weight, ctx.backward = weight, backward
        return weight.multiply(rows, bias, backward)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _FrozenProduct.apply(gradient, ctx.weight, None, not ctx.backward), None, None, None


# Not attributes of the modules, because oneDNN's tensors can be neither copied nor pickled.
_PACKED_WEIGHTS: WeakKeyDictionary[nn.Module, _PackedWeight] = WeakKeyDictionary()


class PackedLinear(nn.Linear):
    """`activation(layer(rows))` on `layer`'s own tensors, through oneDNN where that is faster.

    Adapters at `site` are added before the activation.
    """

    def __init__(
        self, layer: nn.Linear, activation: nn.Module | None = None, site: LayerSite | None = None
    ) -> None:
        super().__init__(layer.in_features, layer.out_features, device=torch.device("meta"))
        self.weight, self.bias = layer.weight, layer.bias
        self.activation = activation or nn.Identity()
        self.site = site

    def forward(self, rows: Tensor, adapters: Sequence[Adapter] = ()) -> Tensor:
        if not self._can_use_onednn(rows):
            product = super().forward(rows)
        elif is_int8_enabled():
            product = _FrozenProduct.apply(rows, self._pack_weight().quantized, self.bias, False)
        elif rows.requires_grad and torch.is_grad_enabled():
            product = _FrozenProduct.apply(rows, self._pack_weight(), self.bias, False)
        elif type(self.activation) is nn.GELU and all(a.site != self.site for a in adapters):
            return self._pack_weight().multiply(rows, self.bias, gelu=self.activation.approximate)
        else:
            product = self._pack_weight().multiply(rows, self.bias)
        return self.activation(add_adapters(adapters, self.site, rows, product))

    def _pack_weight(self) -> _PackedWeight:
        packed = _PACKED_WEIGHTS.get(self)
        if not packed or packed.weight is not self.weight or packed.version != self.weight._version:
            packed = _PACKED_WEIGHTS[self] = _PackedWeight(self.weight)
        return packed

    def _can_use_onednn(self, rows: Tensor) -> bool:
        weight = self.weight
        return (
            rows.is_cpu
            and not torch.compiler.is_compiling()
            and not torch.jit.is_tracing()
            and not torch._C._are_functorch_transforms_active()
            and not torch.is_autocast_enabled("cpu")
            and not isinstance(weight, nn.Parameter)
            and not weight.is_inference()
            # With int8, the batch size must not decide whether an image is quantized.
            and (rows.numel() * self.out_features >= _MIN_PRODUCT_COUNT or is_int8_enabled())
            and _has_kernels(weight.dtype)
        )


def _has_kernels(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return False
    is_native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return is_native or dtype == torch.float32
