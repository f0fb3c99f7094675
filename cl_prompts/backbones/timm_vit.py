"""A timm `VisionTransformer` or `Eva` as a `Tower`, on the model's own layers."""

import math
from typing import Any

import torch
from timm.layers import PatchEmbed, RotaryEmbeddingCat, RotaryEmbeddingDinoV3
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from cl_prompts.backbones.insertions import apply_without_affine
from cl_prompts.backbones.pixels import build_normalization
from cl_prompts.backbones.rotary import RotaryEmbedding
from cl_prompts.backbones.timm_blocks import convert_block, find_block_incompatibility
from cl_prompts.backbones.tower import BackboneSpec, Tower
from cl_prompts.utils.errors import UserError


def validate_plain_vit(model: nn.Module, name: str) -> None:
    """Raise `UserError` if our block loop would not reproduce `model`'s forward pass."""
    if reason := _find_incompatibility(model):
        raise UserError(
            f"The backbone {name!r} cannot be prompted: {reason}. "
            "Use a plain ViT, such as vit_base_patch16_224.augreg_in21k_ft_in1k."
        )


def convert_timm_model(model: Any, origin: BackboneSpec) -> Tower:
    """Return a tower on the layers of `model`, which has `num_classes=0` and is modified."""
    validate_plain_vit(model, origin.name)
    rotary_embedding = None
    if isinstance(model, Eva) and model.rope is not None:
        rotary_embedding = _detach_rotary_embedding(model)
    blocks = [convert_block(block) for block in model.blocks]
    token_count = model.patch_embed.num_patches + model.num_prefix_tokens
    model.blocks = nn.Sequential()  # from here on the model only embeds and reads out
    return Tower(
        nn.Sequential(build_normalization(origin.normalize, model.pretrained_cfg), _Embed(model)),
        blocks,
        _Readout(model),
        width=model.embed_dim,
        patch_size=max(model.patch_embed.patch_size),
        token_count=token_count,
        readout_token_count=model.num_prefix_tokens
        if model.global_pool == "token"
        else token_count,
        origin=origin,
        rotary_embedding=rotary_embedding,
    )


def _find_incompatibility(model: Any) -> str | None:
    if not isinstance(model, VisionTransformer | Eva):
        return f"it is a {type(model).__name__}, not timm's VisionTransformer or Eva"
    if model.in_chans != 3:
        return "it does not take RGB images"
    if not model.global_pool:
        return "it does not pool its tokens into one feature"
    rope = getattr(model, "rope", None)
    if rope is not None and type(rope) not in (RotaryEmbeddingCat, RotaryEmbeddingDinoV3):
        return f"its rotary embedding is {type(rope).__name__}, not EVA-02's or DINOv3's"
    reasons = (find_block_incompatibility(block, model.embed_dim) for block in model.blocks)
    return next(filter(None, reasons), None)


def _detach_rotary_embedding(model: Any) -> RotaryEmbedding:
    rope, model.rope = model.rope, None
    return RotaryEmbedding(rope, model.num_prefix_tokens, model.blocks[0].attn.rotate_half)


class _Embed(nn.Module):
    """Takes images of any size: timm interpolates the position embeddings."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.dynamic_img_size, model.patch_embed.strict_img_size = True, False

    def forward(self, images: Tensor) -> Tensor:
        patch_embed = self.model.patch_embed
        # timm ignores a partial patch, as in 384 = 27 × 14 + 6, only with `strict_img_size`.
        remainder = images.shape[-1] % patch_embed.patch_size[1]
        if remainder and type(patch_embed) is PatchEmbed and not patch_embed.dynamic_img_pad:
            images = images[..., :-remainder, :-remainder]
        # In this layout the patch convolution's output is already [batch, tokens, width].
        patches = patch_embed(images.contiguous(memory_format=torch.channels_last))
        if patches.dim() == 3:  # unless the model was built with dynamic_img_size
            patches = patches.unflatten(1, (math.isqrt(patches.shape[1]), -1))
        tokens = self.model._pos_embed(patches)  # with the detached rotary embedding, for Eva
        return self.model.norm_pre(tokens[0] if isinstance(tokens, tuple) else tokens)


class _Readout(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, average: bool, resets_norm: bool) -> Tensor:
        norm = self.model.norm
        tokens = apply_without_affine(norm, tokens) if resets_norm else norm(tokens)
        if average:
            return self.model.fc_norm(tokens.mean(dim=1))
        return self.model.forward_head(tokens, pre_logits=True)
