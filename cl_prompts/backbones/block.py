"""One pre-norm transformer block, split so that a prompt can enter before its attention."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_prompts.backbones.insertions import (
    Adapter,
    Prefix,
    WeightUpdate,
    add_adapters,
    concatenate_tokens,
)
from cl_prompts.backbones.kernels.onednn import PackedLinear
from cl_prompts.backbones.rotary import Rotation

QKV_SITES = "query", "key", "value"
PROJECTION_SITES = *QKV_SITES, "qkv"  # the last is the fused layer, with all three outputs
_HAS_AMX = torch.cpu._is_amx_tile_supported()


class Projected(NamedTuple):
    """A block's activations before its attention, which no prefix changes."""

    residual: Tensor  # [batch, kept tokens, width]
    queries: Tensor  # [batch, heads, kept tokens, head width]
    keys: Tensor  # [batch, heads, tokens, head width]
    values: Tensor  # as keys

    def append_tokens(self, other: "Projected") -> "Projected":
        return Projected(*map(concatenate_tokens, zip(self, other, strict=True)))


class GatedMlp(nn.Module):
    """`output(norm(gate(tokens) * value(tokens)))`. The attributes have timm's names."""

    def __init__(
        self, gate: PackedLinear, value: PackedLinear, norm: nn.Module, output: PackedLinear
    ) -> None:
        super().__init__()
        self.fc1_g, self.fc1_x, self.norm, self.fc2 = gate, value, norm, output

    def forward(self, tokens: Tensor, adapters: Sequence[Adapter] = ()) -> Tensor:
        return self.fc2(self.norm(self.fc1_g(tokens, adapters) * self.fc1_x(tokens)), adapters)


class Block(nn.Module):
    """A block made of a library's own layers.

    `attention_output` and `feed_forward` may be nested. An adapter reaches each `PackedLinear` in
    them by its `site`.
    """

    def __init__(
        self,
        *,
        head_count: int,
        attention_norm: nn.Module,
        qkv: nn.Linear,
        query_norm: nn.Module,
        key_norm: nn.Module,
        attention_output: nn.Sequential,
        feed_forward: nn.Sequential,
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = attention_norm
        self.qkv = qkv
        self.query_norm = query_norm
        self.key_norm = key_norm
        self.attention_output = attention_output
        self.feed_forward = feed_forward

    def get_site_widths(self) -> dict[str, tuple[int, int]]:
        """Return the input and output width of each site at which an adapter can be added."""
        widths = {site: (x.in_features, x.out_features) for site, x in self._find_layers().items()}
        widths["qkv"] = self.qkv.in_features, self.qkv.out_features
        return widths | dict.fromkeys((*QKV_SITES, "mlp"), (self.qkv.in_features,) * 2)

    @torch.inference_mode(False)  # a later backward pass could not use inference tensors
    @torch.no_grad()
    def merge_update(self, update: WeightUpdate) -> "Block":
        """Return a copy with `update` in its weights, which shares the unchanged tensors."""
        if update.cache is None or not _is_same_weight(update.cache[0], self.qkv.weight):
            merged = copy.deepcopy(self, {id(tensor): tensor for tensor in self.buffers()})
            layers = merged._find_layers() | dict.fromkeys(PROJECTION_SITES, merged.qkv)
            sums: dict[nn.Module, Tensor] = {}  # in fp32, so that 16-bit weights are rounded once
            for site, matrix in update.compute():
                if (layer := layers[site]) not in sums:
                    sums[layer] = layer.weight.to(torch.float32, copy=True)
                start = len(matrix) * QKV_SITES.index(site) if site in QKV_SITES else 0
                sums[layer][start : start + len(matrix)] += matrix
            for module, weight in sums.items():
                module.weight = weight.to(self.qkv.weight.dtype)
            update.cache = self.qkv.weight, merged
        return cast(Block, update.cache[1])

    def project(
        self,
        tokens: Tensor,
        adapters: Sequence[Adapter] = (),
        keep: slice | Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> Projected:
        """Project `tokens` [batch, tokens, width], and apply any `rotation` to queries and keys.

        Only the tokens that `keep` indexes get an output.
        """
        normed = kept = self.attention_norm(tokens)
        if keep is not None:
            tokens, kept = tokens[:, keep], normed[:, keep]
        if keep is None or _has_fused_adapter(adapters):
            queries, *keys_and_values = self._apply_qkv(normed, adapters)
            queries = queries if keep is None else queries[:, keep]
        else:
            queries, keys_and_values = self._apply_qkv_rows(kept, slice(tokens.shape[-1])), None
        queries = add_adapters(adapters, "query", kept, queries)
        keys, values = self._project_keys_and_values(normed, adapters, keys_and_values)
        queries, keys = self.query_norm(self._split_heads(queries)), self._split_heads(keys)
        if rotation is not None:
            queries = rotation.rotate(queries, normed.shape[1], keep)
            keys = rotation.rotate(keys, normed.shape[1])
        return Projected(tokens, queries, keys, self._split_heads(values))

    def project_prefix(self, tokens: Tensor, adapters: Sequence[Adapter] = ()) -> Prefix:
        """Return the keys and values of `tokens` [batch, length, width], for others to attend."""
        normed = self.attention_norm(tokens)
        outputs = self._apply_qkv(normed, adapters)[1:] if _has_fused_adapter(adapters) else None
        return self._project_keys_and_values(normed, adapters, outputs)

    def forward(
        self,
        projected: Projected,
        prefixes: Sequence[Prefix] = (),
        adapters: Sequence[Adapter] = (),
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Apply attention and the MLP, and return [batch, kept tokens, width].

        `attention_mask` [kept tokens, tokens] is true where a query may attend to a key.
        """
        residual, queries, keys, values = projected
        keys = concatenate_tokens([keys, *(self._split_heads(p.keys) for p in prefixes)])
        values = concatenate_tokens([values, *(self._split_heads(p.values) for p in prefixes)])
        attended = _attend(queries, keys, values, attention_mask).transpose(1, 2).flatten(2)
        tokens = residual + _apply_layers(self.attention_output, attended, adapters)
        outputs = _apply_layers(self.feed_forward, tokens, adapters)
        return tokens + add_adapters(adapters, "mlp", tokens, outputs)

    def _find_layers(self) -> dict[str, nn.Linear]:
        layers = (module for module in self.modules() if isinstance(module, PackedLinear))
        return {layer.site: layer for layer in layers if layer.site}

    def _project_keys_and_values(
        self, normed: Tensor, adapters: Sequence[Adapter], outputs: Sequence[Tensor] | None
    ) -> Prefix:
        """`outputs` holds the fused layer's keys and values, if they are computed already."""
        rows = slice(normed.shape[-1], None)
        keys, values = outputs or self._apply_qkv_rows(normed, rows).chunk(2, dim=-1)
        keys = add_adapters(adapters, "key", normed, keys).unflatten(-1, (self.head_count, -1))
        return Prefix(
            self.key_norm(keys).flatten(2), add_adapters(adapters, "value", normed, values)
        )

    def _apply_qkv(self, normed: Tensor, adapters: Sequence[Adapter]) -> Sequence[Tensor]:
        return add_adapters(adapters, "qkv", normed, self.qkv(normed)).chunk(3, dim=-1)

    def _apply_qkv_rows(self, normed: Tensor, rows: slice) -> Tensor:
        bias = None if self.qkv.bias is None else self.qkv.bias[rows]
        return F.linear(normed, self.qkv.weight[rows], bias)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.head_count, -1)).transpose(1, 2)


def build_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Return a layer on `weight` [output width, input width] and `bias`."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device=torch.device("meta"))
    layer.weight = nn.Parameter(weight.detach().contiguous())
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach()))
    return layer


def _is_same_weight(cached: Tensor, current: Tensor) -> bool:
    if torch.compiler.is_exporting():  # which replaces the weights by placeholders
        return (cached.dtype, cached.device) == (current.dtype, current.device)
    return cached is current


def _has_fused_adapter(adapters: Sequence[Adapter]) -> bool:
    return any(adapter.site == "qkv" for adapter in adapters)


def _apply_layers(module: nn.Module, inputs: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    if isinstance(module, nn.Sequential):
        for layer in module:
            inputs = _apply_layers(layer, inputs, adapters)
        return inputs
    takes_adapters = isinstance(module, (PackedLinear, GatedMlp))
    return module(inputs, adapters) if takes_adapters else module(inputs)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if queries.is_cpu and queries.dtype == torch.bfloat16 and (keys.requires_grad or not _HAS_AMX):
        # In bf16, torch's fused CPU kernel beats two products only on AMX, with no backward pass.
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        return scores.softmax(dim=-1) @ values
    return F.scaled_dot_product_attention(queries, keys, values, mask)
