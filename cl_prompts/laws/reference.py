"""The reference ViT, computed from its equations with none of the tower's code or shortcuts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cl_prompts.backbones import (
    Adapter,
    NormReset,
    Prefix,
    TokenOffset,
    Tokens,
    TokenTransform,
    WeightUpdate,
)
from cl_prompts.backbones.insertions import Insertion, Insertions, list_insertions


def compute_reference_features(
    vit: Any, images: Tensor, insertions: Insertions, pool_prompt_tokens: bool = False
) -> Tensor:
    """Return features [batch, width] of `images` [batch, 3, size, size] under timm's `vit`.

    They are the class token, or with `pool_prompt_tokens` the mean of the prompt tokens.
    """
    batch_size = len(images)
    tokens = torch.cat([vit.cls_token.expand(batch_size, 1, -1), vit.patch_embed(images)], dim=1)
    tokens, token_count = tokens + vit.pos_embed, tokens.shape[1]
    for index, block in enumerate(vit.blocks):
        inserted = list_insertions(insertions, index)
        prompts = [i.tokens.expand(batch_size, -1, -1) for i in inserted if isinstance(i, Tokens)]
        tokens = tokens[:, :token_count] if prompts else tokens
        for each in inserted:
            if isinstance(each, TokenOffset):
                offset_tokens = tokens[:, :token_count] + each.offsets
                tokens = torch.cat([offset_tokens, tokens[:, token_count:]], dim=1)
            elif isinstance(each, TokenTransform):
                tokens = each.function(tokens)
        tokens = _run_block(block, torch.cat([tokens, *prompts], dim=1), inserted)
    if any(isinstance(i, NormReset) for i in list_insertions(insertions, len(vit.blocks) - 1)):
        centred = tokens - tokens.mean(dim=2, keepdim=True)
        tokens = centred / (centred.square().mean(dim=2, keepdim=True) + vit.norm.eps).sqrt()
    else:
        tokens = vit.norm(tokens)
    return tokens[:, token_count:].mean(dim=1) if pool_prompt_tokens else tokens[:, 0]


def _run_block(block: Any, tokens: Tensor, inserted: Sequence[Insertion]) -> Tensor:
    def sum_adapters(site: str, inputs: Tensor) -> Tensor | int:
        adapters = (i for i in inserted if isinstance(i, Adapter) and i.site == site)
        updates = (pair for i in inserted if isinstance(i, WeightUpdate) for pair in i.compute())
        merged = sum(inputs @ matrix.T for location, matrix in updates if location == site)
        return merged + sum(adapter.function(inputs) for adapter in adapters)

    attention, mlp, normed = block.attn, block.mlp, block.norm1(tokens)
    fused = attention.qkv(normed) + sum_adapters("qkv", normed)
    projections = zip(("query", "key", "value"), fused.chunk(3, dim=2), strict=True)
    queries, keys, values = (part + sum_adapters(site, normed) for site, part in projections)
    head_count = attention.num_heads
    queries = torch.cat([attention.q_norm(q) for q in queries.chunk(head_count, dim=2)], dim=2)
    keys = torch.cat([attention.k_norm(k) for k in keys.chunk(head_count, dim=2)], dim=2)
    for prefix in inserted:
        if isinstance(prefix, Prefix):
            keys = torch.cat([prefix.keys.expand(len(tokens), -1, -1), keys], dim=1)
            values = torch.cat([prefix.values.expand(len(tokens), -1, -1), values], dim=1)
    by_head = zip(*(x.chunk(head_count, dim=2) for x in (queries, keys, values)), strict=True)
    heads = [torch.softmax(q @ k.mT / q.shape[2] ** 0.5, dim=2) @ v for q, k, v in by_head]
    attended = torch.cat(heads, dim=2)
    tokens = tokens + attention.proj(attended) + sum_adapters("attention_output", attended)
    normed = block.norm2(tokens)
    hidden = mlp.act(mlp.fc1(normed) + sum_adapters("mlp_hidden", normed))
    outputs = tokens + mlp.fc2(hidden) + sum_adapters("mlp_output", hidden)
    return outputs + sum_adapters("mlp", tokens)
