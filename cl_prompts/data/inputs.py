"""Convert the files, bytes, PIL images, arrays and tensors that Python callers pass to RGB."""

import threading
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cl_prompts.data.bit_depth import scale_samples
from cl_prompts.data.images import convert_image, decode_image, read_image, translate_errors
from cl_prompts.data.sources import EmbeddedImage
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import StrPath

ImageInput = StrPath | EmbeddedImage | bytes | bytearray | Image.Image | NDArray[Any] | Tensor
ImageInputs = Iterable[ImageInput] | NDArray[Any] | Tensor

_CHANNEL_COUNTS = 1, 3, 4
_LOAD_LOCK = threading.Lock()  # a lazily opened PIL image may be in a batch twice


def list_inputs(images: ImageInputs) -> list[ImageInput]:
    """Return `images`, an iterable or a 4-dimensional batch, as a list. One image is an error."""
    if isinstance(images, np.ndarray | Tensor):
        is_single = images.ndim != 4 and not _is_text_array(images)
    else:
        is_single = isinstance(images, str | PathLike | bytes | bytearray | Image.Image)
    if is_single:
        raise UserError("Give a list of images, even for one, or a batch with 4 dimensions.")
    return list(images)


def read_input(source: ImageInput, index: int, pixel_max: float | None) -> Image.Image:
    """Return `source` as an upright 8-bit RGB image. Errors name its path, or else its `index`."""
    if isinstance(source, str | PathLike):
        return read_image(Path(source).expanduser(), pixel_max)
    if isinstance(source, EmbeddedImage):
        return read_image(source, pixel_max)
    with translate_errors(f"at index {index}"):
        if isinstance(source, bytes | bytearray):
            return decode_image(bytes(source), pixel_max)
        if isinstance(source, Image.Image):
            with _LOAD_LOCK:
                source.load()
            return convert_image(source, pixel_max)
        if isinstance(source, Tensor):
            tensor = source.detach().cpu()
            pixels = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            return _convert_pixels(pixels, pixel_max, channel_axes=(0, -1))
        if isinstance(source, np.ndarray):
            return _convert_pixels(source, pixel_max, channel_axes=(-1, 0))
        kinds = "a path, bytes, a PIL image, an array or a tensor"
        raise TypeError(f"expected {kinds}, got {type(source).__name__}")


def _is_text_array(images: NDArray[Any] | Tensor) -> bool:
    return isinstance(images, np.ndarray) and images.ndim == 1 and images.dtype.kind in "OU"


def _convert_pixels(
    pixels: NDArray[Any], pixel_max: float | None, channel_axes: tuple[int, int]
) -> Image.Image:
    """The channels are on the first of `channel_axes` that has a possible size."""
    shape = list(pixels.shape)
    if pixels.ndim == 2:
        pixels, channel_axes = pixels[..., None], (-1, 0)
    axes = [a for a in channel_axes if pixels.ndim == 3 and pixels.shape[a] in _CHANNEL_COUNTS]
    if not (axes and pixels.size):
        raise ValueError(f"its shape is {shape}; expected a height, a width and 1, 3 or 4 channels")
    pixels = np.moveaxis(pixels, axes[0], -1)
    if pixels.dtype == np.uint8:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    elif pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(
                f"its values are from {pixels.min():g} to {pixels.max():g}; floats must be in "
                "[0, 1], without normalization"
            )
        image = scale_samples(pixels, 1)
    elif pixels.dtype == np.uint16:
        image = scale_samples(pixels, pixel_max)
    else:
        raise TypeError(f"its dtype is {pixels.dtype}; expected uint8, uint16 or a float")
    return convert_image(image, None)
