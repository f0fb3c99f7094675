"""The conversion of timm's ViT and EVA blocks to a `Block`, and of its weights back."""

from collections import OrderedDict
from typing import Any

import torch
from timm.layers import Attention, AttentionRope, GluMlp, LayerScale, Mlp, SwiGLU
from timm.models.eva import EvaAttention, EvaBlock
from timm.models.vision_transformer import Block as VitBlock
from torch import Tensor, nn

from cl_prompts.backbones.block import Block, GatedMlp, build_linear
from cl_prompts.backbones.kernels.onednn import PackedLinear
from cl_prompts.utils.errors import UserError

# Each layer of a timm ViT's block, by its name in a `Block`.
_LAYER_NAMES = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "query_norm": "attn.q_norm",
    "key_norm": "attn.k_norm",
    "attention_output.0": "attn.norm",
    "attention_output.1": "attn.proj",
    "attention_output.2": "ls1",
    "feed_forward.0": "norm2",
    "feed_forward.1": "mlp",
    "feed_forward.2": "ls2",
}


def find_block_incompatibility(block: Any, width: int) -> str | None:
    """Return why a `Block` cannot reproduce the timm `block` on tokens of `width`, if it cannot."""
    if type(block) not in (VitBlock, EvaBlock):
        return f"its blocks are {type(block).__name__}, not standard pre-norm blocks"
    attention = block.attn
    if (
        type(attention) not in (Attention, AttentionRope, EvaAttention)
        or attention.gate is not None
        or attention.num_heads * attention.head_dim != width
        or getattr(attention, "num_kv_groups", 1) != 1
    ):
        return "its attention is not standard multi-head attention"
    return None


def convert_block(block: Any) -> Block:
    """Return a `Block` on the layers of the timm `block`, which is modified."""
    attention = block.attn
    if isinstance(block, EvaBlock):
        attention_scale, mlp_scale = map(_build_layer_scale, (block.gamma_1, block.gamma_2))
    else:
        attention_scale, mlp_scale = block.ls1, block.ls2
    output = PackedLinear(attention.proj, site="attention_output")
    return Block(
        head_count=attention.num_heads,
        attention_norm=block.norm1,
        qkv=PackedLinear(_fuse_projections(attention)),
        query_norm=attention.q_norm,
        key_norm=attention.k_norm,
        attention_output=nn.Sequential(attention.norm, output, attention_scale),
        feed_forward=nn.Sequential(block.norm2, _convert_mlp(block.mlp), mlp_scale),
    )


def get_timm_state(block: Block, target: nn.Module) -> dict[str, Tensor]:
    """Return the weights of `block` as the state dict of the timm block `target`."""
    state: dict[str, Tensor] = {}
    for name, timm_name in _LAYER_NAMES.items():
        state |= block.get_submodule(name).state_dict(prefix=f"{timm_name}.")
    # The keys of EVA's blocks.
    state |= {f"gamma_{i}": state[f"ls{i}.gamma"] for i in (1, 2) if f"ls{i}.gamma" in state}
    for part, weight in zip("qkv", block.qkv.weight.chunk(3), strict=True):
        state[f"attn.{part}_proj.weight"] = weight
    if block.qkv.bias is not None:
        for part, bias in zip("qkv", block.qkv.bias.chunk(3), strict=True):
            state[f"attn.{part}_proj.bias"] = state[f"attn.{part}_bias"] = bias
        if isinstance(target.attn, EvaAttention) and state["attn.k_bias"].any():
            raise UserError(
                "Fine-tuning has learned a key bias, which timm's EVA blocks do not have. "
                "Export this model as onnx or pt2."
            )
    return {key: state[key] for key in target.state_dict()}


def _fuse_projections(attention: Any) -> nn.Linear:
    """EVA stores the query, key and value layers, or their biases, separately."""
    if attention.qkv is None:
        layers = attention.q_proj, attention.k_proj, attention.v_proj
        weight, biases = torch.cat([x.weight for x in layers]), [x.bias for x in layers]
    elif isinstance(attention, EvaAttention):
        weight, biases = attention.qkv.weight, [attention.q_bias, None, attention.v_bias]
    else:
        return attention.qkv
    if (query_bias := biases[0]) is None:
        return build_linear(weight)
    return build_linear(
        weight, torch.cat([torch.zeros_like(query_bias) if b is None else b for b in biases])
    )


def _build_layer_scale(gamma: nn.Parameter | None) -> nn.Module:
    if gamma is None:
        return nn.Identity()
    layer = LayerScale(len(gamma))
    layer.gamma = gamma
    return layer


def _convert_mlp(mlp: Any) -> nn.Module:
    """The layers keep timm's names, which are tensor keys of fine-tuned models."""
    kind = type(mlp)
    if kind not in (Mlp, GluMlp, SwiGLU):
        return mlp
    output = PackedLinear(mlp.fc2, site="mlp_output")
    if kind is SwiGLU:
        gate = PackedLinear(mlp.fc1_g, mlp.act, "mlp_hidden")
        return GatedMlp(gate, PackedLinear(mlp.fc1_x), mlp.norm, output)
    if kind is GluMlp:
        mlp.fc1, mlp.act = PackedLinear(mlp.fc1, site="mlp_hidden"), _Gate(mlp.act, mlp.gate_last)
    else:
        mlp.fc1, mlp.act = PackedLinear(mlp.fc1, mlp.act, "mlp_hidden"), nn.Identity()
    mlp.fc2 = output
    return nn.Sequential(OrderedDict(mlp.named_children()))  # in the order of its forward pass


class _Gate(nn.Module):
    """Multiplies one half of the channels by the `activation` of the other."""

    def __init__(self, activation: nn.Module, is_gate_last: bool) -> None:
        super().__init__()
        self.activation, self.is_gate_last = activation, is_gate_last

    def forward(self, hidden: Tensor) -> Tensor:
        first, last = hidden.chunk(2, dim=-1)
        return first * self.activation(last) if self.is_gate_last else self.activation(first) * last
