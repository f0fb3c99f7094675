"""Decode high-depth images (over 8 bits a sample) and scale them by `pixel_max`."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

from cl_prompts.utils.errors import UserError

PIXEL_RANGES = (1, 255, 1023, 4095, 16383, 65535)
_MAX_14_BIT = 16383
_MAX_16_BIT = 65535
_STRIP_HEIGHT = 64  # the rows that are in float64 at once

# Pillow keeps only the high byte of 16-bit colour samples. Decoding the file again in the opposite
# byte order yields the low byte. "LA;16B" has no such counterpart, so it is read as four bytes.
_NON_NATIVE_ORDER = "B" if sys.byteorder == "little" else "L"
_LOW_BYTE_RAW_MODES = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, opposite in (("B", "L"), ("L", "B"), ("N", _NON_NATIVE_ORDER))
}


def infer_pixel_max(largest_value: float | None, requested: float | None = None) -> float | None:
    """Return `requested`, else the smallest of `PIXEL_RANGES` that covers `largest_value`.

    `largest_value` is the result of `validate_images` for the whole data set, and `requested` is
    the configured or stored `pixel_max`. The result is None if both are None. Raises `UserError` if
    `requested` is too small or no standard range fits.
    """
    if requested is not None and (largest_value or 0) > requested:
        raise UserError(
            f"The largest pixel value, {largest_value:g}, exceeds pixel_max={requested:g}."
        )
    if largest_value is None or requested is not None:
        return requested
    # Floats slightly above 1, such as HDR or reflectance values, are not 8-bit data.
    is_unbounded_float = isinstance(largest_value, float) and 1 < largest_value < 32
    if is_unbounded_float or largest_value > _MAX_16_BIT:
        raise UserError(
            f"The largest pixel value is {largest_value:g}, which matches no standard range. "
            "Set pixel_max to the value that represents white."
        )
    return next(pixel_max for pixel_max in PIXEL_RANGES if largest_value <= pixel_max)


def is_high_depth(image: ImageFile.ImageFile) -> bool:
    """Return whether the header of `image`, which is not yet loaded, has over 8 bits a sample."""
    return _is_high_depth_grey(image) or _is_16_bit_colour(image)


def load_samples(
    image: ImageFile.ImageFile, reopen: Callable[[], ImageFile.ImageFile]
) -> NDArray[Any] | None:
    """Load `image` and return its exact samples [height, width, 1, 3 or 4], or None if 8-bit.

    `image` must be open and not yet loaded, and `reopen` opens the same file again. Raises
    `ValueError` if no `pixel_max` can scale the samples.
    """
    is_16_bit_colour = _is_16_bit_colour(image)
    raw_mode = _get_raw_mode(image) if is_16_bit_colour else None
    image.load()
    if not is_16_bit_colour:
        return get_grey_samples(image)
    high_bytes = np.asarray(image).astype(np.uint16)
    if raw_mode not in _LOW_BYTE_RAW_MODES:
        if high_bytes[..., :3].max() << 8 <= _MAX_14_BIT:
            raise ValueError(
                "its 16-bit colour values fit in 14 bits, and Pillow drops their low byte in this "
                "encoding, so pixel_max cannot apply; save it as PNG or interleaved TIFF"
            )
        return high_bytes << 8
    with reopen() as reopened:
        low_mode = _LOW_BYTE_RAW_MODES[raw_mode]
        reopened.tile = [
            tile._replace(
                args=(low_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else low_mode
            )
            for tile in reopened.tile
        ]
        low_bytes = np.asarray(reopened)
    if raw_mode == "LA;16B":
        low_bytes = low_bytes[..., [1, 1, 1, 3]]
    high_bytes <<= 8
    high_bytes |= low_bytes
    return high_bytes


def get_grey_samples(image: Image.Image) -> NDArray[Any] | None:
    """Return the samples [height, width, 1] of `image`, or None unless its mode is high-depth."""
    if not _is_high_depth_grey(image):
        return None
    samples = np.asarray(image)[..., None]
    if not np.isfinite(samples).all() or samples.min() < 0:
        raise ValueError("it has negative or non-finite values; rescale it to 0..pixel_max")
    return samples


def get_largest_value(samples: NDArray[Any]) -> float:
    """Return the largest value in `samples` [height, width, channels], excluding alpha."""
    return samples[..., :3].max().item()


def scale_samples(samples: NDArray[Any], pixel_max: float | None) -> Image.Image:
    """Scale `samples` [height, width, channels] to an 8-bit image in mode L, RGB or RGBA.

    `pixel_max` is the value that represents white; None accepts only full-range 16-bit data. Raises
    `ValueError` if the samples do not fit it.
    """
    largest_value, is_float = get_largest_value(samples), samples.dtype.kind == "f"
    if pixel_max is None:
        is_full_range = not is_float and _MAX_14_BIT < largest_value <= _MAX_16_BIT
        if largest_value and not is_full_range:
            raise ValueError(
                f"its largest value is {largest_value:g}, so it is not full-range 16-bit data; "
                "set pixel_max to the value that represents white, such as 4095 for 12 bits"
            )
        pixel_max = _MAX_16_BIT
    if largest_value > pixel_max:
        raise ValueError(f"its largest value, {largest_value:g}, exceeds pixel_max={pixel_max}")
    bands = []
    for channel in np.moveaxis(samples, -1, 0):
        # Only alpha can exceed pixel_max here, and it then has the file's range.
        channel_max = pixel_max if channel.max().item() <= pixel_max else _MAX_16_BIT
        scaled = np.empty(channel.shape, np.uint8)
        for top in range(0, len(channel), _STRIP_HEIGHT):
            rows = slice(top, top + _STRIP_HEIGHT)
            values = channel[rows].astype(np.float64)
            if is_float or channel_max < 255:
                scaled[rows] = np.round(values * 255 / channel_max)
            else:  # a right shift, if channel_max + 1 is a power of two
                scaled[rows] = np.floor(values * 256 / (channel_max + 1))
        bands.append(Image.fromarray(scaled))
    return Image.merge({1: "L", 3: "RGB", 4: "RGBA"}[len(bands)], bands)


def _is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    if image.format == "PPM":
        arguments = image.tile[0].args
        return isinstance(arguments, tuple) and arguments[-1] == _MAX_16_BIT
    if image.format == "JPEG2000" and image.fp is not None:
        image.fp.seek(0)
        # The codestream's SIZ segment holds the first component's bit depth minus 1.
        return image.fp.read(1 << 16).partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f"
    return image.format == "PNG" and ";16" in (_get_raw_mode(image) or "")


def _get_raw_mode(image: ImageFile.ImageFile) -> str | None:
    """Return the decoder's raw mode, or None for a planar TIFF, whose decoder may ignore it."""
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    if is_tiff and image.getexif().get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        return None
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
