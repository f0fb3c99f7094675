"""Crop and resize a batch of images of any sizes, in a fixed number of tensor operations."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from cl_prompts.data.loading.pipeline import Crop, ImagePipeline

# The padded crops are converted to float in this many parts, to limit the peak memory.
_STRIP_COUNT = 8
# Sums of 8-bit values times multiples of 1 / this are exact in fp32, so padding changes no result.
_WEIGHT_STEPS = 2**15


def crop_batch(
    images: Sequence[Tensor],
    widths: Sequence[int],
    crops: Sequence[Crop],
    pipeline: ImagePipeline,
    upload: Callable[[Any], Tensor],
) -> Tensor:
    """Return `pipeline.apply_crop` of each image, as [batch, 3, size, size] in [0, 1].

    Each of `images` is a flattened uint8 [height, width, 3] with its entry of `widths`, and
    `upload` copies a list to their device.
    """
    offsets = accumulate((image.numel() for image in images), initial=0)
    boxes = [
        (offset + 3 * (crop.top * width + crop.left), 3 * width, *crop[2:])
        for offset, width, crop in zip(offsets, widths, crops, strict=False)
    ]
    starts, strides, crop_heights, crop_widths, flips = upload(boxes).T[..., None]
    max_height, max_width = max(c.height for c in crops), max(c.width for c in crops)

    # Every crop is read as `max_height` windows of `max_width` pixels. The excess has no weight.
    padding = images[0].new_zeros(3 * max_width)
    windows = torch.cat([*images, padding]).unfold(0, 3 * max_width, 1)
    row_count = max(max_height, _STRIP_COUNT)
    row_indices = torch.arange(0, row_count, 1, device=windows.device)
    row_starts = starts + strides * row_indices.minimum(crop_heights - 1)

    def gather_rows(row_starts: Tensor) -> Tensor:
        rows = windows[row_starts].unflatten(2, (max_width, 3)).transpose(2, 3)
        return rows.to(torch.float32, memory_format=torch.contiguous_format)  # [batch, rows, 3, x]

    if pipeline.crops_original:
        x_weights = _compute_weights(crop_widths, max_width, pipeline).mT
        strips = [
            _round_pixels(gather_rows(strip).flatten(1, 2).bmm(x_weights))
            for strip in row_starts.tensor_split(_STRIP_COUNT, dim=1)
        ]
        rows = torch.cat(strips, dim=1).view(len(crops), row_count, -1)
        y_weights = _compute_weights(crop_heights, row_count, pipeline)
        pixels = _round_pixels(y_weights.bmm(rows)).unflatten(2, (3, -1))
    else:
        pixels = gather_rows(row_starts[:, :max_height])
    pixels = torch.where(flips.bool()[..., None, None], pixels.flip(3), pixels)
    return pixels.div_(255).transpose(1, 2).contiguous()


def _compute_weights(lengths: Tensor, padded_length: int, pipeline: ImagePipeline) -> Tensor:
    """Return Pillow's resampling weights [batch, size, padded_length] for `lengths` [batch, 1]."""
    inputs, outputs = (
        torch.arange(0.5, count, 1, device=lengths.device)
        for count in (padded_length, pipeline.size)
    )
    scales = lengths[..., None] / pipeline.size
    distances = (inputs - outputs[:, None] * scales).div_(scales.clamp(min=1)).abs_()
    if pipeline.preprocessing.interpolation == "bicubic":  # Keys' kernel with a = -0.5
        distances.clamp_(max=2)
        inner = (1.5 * distances - 2.5).mul_(distances).mul_(distances).add_(1)
        outer = (distances - 2).square_().mul_(1 - distances).mul_(0.5)
        weights = torch.where(distances < 1, inner, outer)
    else:
        weights = distances.neg_().add_(1).clamp_(min=0)
    weights.mul_((inputs < lengths)[:, None] * _WEIGHT_STEPS).round_()
    return weights.div_(weights.sum(2, keepdim=True) / _WEIGHT_STEPS).round_().div_(_WEIGHT_STEPS)


def _round_pixels(pixels: Tensor) -> Tensor:
    """Round `pixels` to 8 bits in place, as Pillow does after each axis."""
    return pixels.add_(0.5).floor_().clamp_(0, 255)
