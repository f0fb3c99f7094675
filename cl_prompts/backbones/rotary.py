"""Rotary position embeddings, which rotate the queries and keys of an image's patches."""

import copy
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import apply_rot_embed
from torch import Tensor


class Rotation(NamedTuple):
    """The rotation of each of an image's tokens. Any prompt tokens after them are not rotated."""

    sines: Tensor  # [image tokens, head width]
    cosines: Tensor
    pairs_halves: bool  # whether channel i pairs with i + width / 2, instead of its neighbour

    def rotate(self, heads: Tensor, token_count: int, keep: slice | Tensor | None = None) -> Tensor:
        """Rotate `heads` [batch, heads, kept tokens, head width], `keep` of `token_count`."""
        sines, cosines = self.sines, self.cosines
        if prompt_length := token_count - len(sines):
            sines, cosines = _pad_with_identity(sines, cosines, 0, prompt_length)
        if keep is not None:
            sines, cosines = sines[keep], cosines[keep]
        return apply_rot_embed(heads, sines, cosines, self.pairs_halves)


class RotaryEmbedding:
    """The `Rotation` for each size of patch grid. Not a module, so that it stays in fp32.

    Args:
        rope: timm's rotary embedding module.
        prefix_token_count: The class and register tokens before the patches, which are not rotated.
        pairs_halves: As in `Rotation`.
    """

    def __init__(self, rope: Any, prefix_token_count: int, pairs_halves: bool) -> None:
        self._rope = rope.eval()
        self._prefix_token_count = prefix_token_count
        self._pairs_halves = pairs_halves
        self._rotations: dict[tuple[int, torch.device], Rotation] = {}

    def get_rotation(self, token_count: int, device: torch.device) -> Rotation:
        """Return the rotation, on `device`, of a square image of `token_count` tokens."""
        key = token_count, device
        rotation = self._rotations.get(key) or self._compute_rotation(*key)
        if not torch.compiler.is_compiling():  # a tracer's tensors are placeholders
            self._rotations[key] = rotation
        return rotation

    @torch.inference_mode(False)  # a later backward pass could not use inference tensors
    def _compute_rotation(self, token_count: int, device: torch.device) -> Rotation:
        grid_size = [math.isqrt(token_count - self._prefix_token_count)] * 2
        rope = copy.deepcopy(self._rope)  # resizing modifies it, and threads share a tower
        rope.update_feat_shape(grid_size)
        sines, cosines = rope.get_embed(grid_size).to(device).chunk(2, dim=-1)
        sines, cosines = _pad_with_identity(sines, cosines, self._prefix_token_count, 0)
        return Rotation(sines, cosines, self._pairs_halves)


def _pad_with_identity(
    sines: Tensor, cosines: Tensor, before: int, after: int
) -> tuple[Tensor, Tensor]:
    padding = 0, 0, before, after
    return F.pad(sines, padding), F.pad(cosines, padding, value=1.0)
