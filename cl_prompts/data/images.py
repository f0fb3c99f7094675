"""Decode image files to upright 8-bit RGB."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from cl_prompts.data.bit_depth import (
    get_grey_samples,
    get_largest_value,
    is_high_depth,
    load_samples,
    scale_samples,
)
from cl_prompts.data.decoding_threads import LARGE_PIXEL_COUNT, run_decoder
from cl_prompts.data.image_metadata import get_transpose, strip_metadata
from cl_prompts.data.sources import EncodedImage
from cl_prompts.utils.console import create_progress_bar
from cl_prompts.utils.errors import UserError

# An explicit allowlist, because Pillow renders EPS by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")

# Both lists include unsupported formats, so that such files are rejected instead of skipped.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".webp", ".avif", ".jp2"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg", ".psd", ".dcm"),
    *(".orf", ".raf", ".rw2", ".exr", ".tga", ".pcx", ".qoi"),
}
_IMAGE_SIGNATURE = re.compile(
    rb"""
      \xff\xd8\xff | \x89PNG | GIF8[79]a | BM.{4}\0{4} | RIFF.{4}WEBP
    | II[*+]\0 | MM\0[*+]                                 # TIFF, BigTIFF and most camera raw
    | P[1-6f]\s+(\#[^\n]*\n\s*)*\d+\s+\d+\s               # Netpbm
    | \0\0\0\x0c(jP\x20|JXL)\x20 | \xff\x4f\xff\x51       # JPEG 2000 and JPEG XL
    | .{4}ftyp(avi[fs]|hei[cx]|m[is]f1|crx)               # AVIF, HEIF and CR3
    | 8BPS\0 | .{128}DICM                                 # Photoshop and DICOM
    """,
    re.DOTALL | re.VERBOSE,
)

IS_REDUCED_KEY = "clprompts.is_reduced"  # in the `info` of an image that `min_side` made smaller
_MAX_REDUCTION = 32
_STRIP_HEIGHT = 8  # in rows of the reduced image


@dataclass(frozen=True)
class _DecodedImage:
    image: Image.Image
    samples: NDArray[Any] | None  # exact values, if the file is high-depth
    transpose: Image.Transpose | None


def read_image(
    source: EncodedImage | NDArray[np.uint8],
    pixel_max: float | None = None,
    *,
    min_side: int | None = None,
    background_colour: str = "white",
) -> Image.Image:
    """Read `source`, encoded or pixels [height, width, 3], as an upright 8-bit RGB image.

    `pixel_max` is the value that represents white in 16-bit, 32-bit and float files; with None they
    must be full-range 16-bit data. With `min_side`, a JPEG or a large image is reduced by an
    integer factor that leaves both sides at least that long. `background_colour` fills transparent
    pixels. Raises a `UserError` that names the file if it cannot be decoded or does not fit
    `pixel_max`.
    """
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    with translate_errors(source):
        return decode_image(source, pixel_max, min_side, background_colour)


def decode_image(
    source: EncodedImage | bytes,
    pixel_max: float | None,
    min_side: int | None = None,
    background_colour: str = "white",
) -> Image.Image:
    """Decode `source` as `read_image` does. Call it inside `translate_errors`."""

    def convert(decoded: _DecodedImage) -> Image.Image:
        return _convert_to_rgb(decoded, pixel_max, background_colour, min_side)

    return _decode_file(source, min_side, convert)


def convert_image(
    image: Image.Image, pixel_max: float | None, min_side: int | None = None
) -> Image.Image:
    """Convert the loaded `image` as `read_image` does. Call it inside `translate_errors`."""
    decoded = _DecodedImage(image, get_grey_samples(image), get_transpose(image))
    return _convert_to_rgb(decoded, pixel_max, "white", min_side)


def read_mask(path: Path) -> Image.Image:
    """Read the mask at `path` as upright 8-bit RGB on black. A high-depth maximum becomes white."""

    def convert(decoded: _DecodedImage) -> Image.Image:
        pixel_max = None if decoded.samples is None else get_largest_value(decoded.samples)
        return _convert_to_rgb(decoded, pixel_max or None, "black", min_side=None)

    with translate_errors(path):
        return _decode_file(path, None, convert)


def validate_images(files: Iterable[EncodedImage]) -> float | None:
    """Decode all `files` up front, so that a corrupt one cannot abort a run later.

    Returns the largest pixel value among the high-depth files, which may have any range, or None if
    there are none.
    """

    def measure_image(decoded: _DecodedImage) -> float | None:
        if decoded.samples is not None:
            return get_largest_value(decoded.samples)
        _convert_to_rgb(decoded, None, "white", min_side=1)
        return None

    def measure_file(path: EncodedImage) -> float | None:
        with translate_errors(path):
            return _decode_file(path, 1, measure_image)

    paths = list(dict.fromkeys(files))
    with ThreadPoolExecutor() as pool:
        results = pool.map(measure_file, paths)
        values = create_progress_bar(results, desc="Checking images", total=len(paths), delay=2)
        return max((value for value in values if value is not None), default=None)


def validate_headers(files: Iterable[EncodedImage]) -> float | None:
    """Do `validate_images`, but read only the header of an 8-bit file, which may be truncated."""

    def needs_decoding(file: EncodedImage) -> bool:
        with suppress(Exception):  # `validate_images` recovers from it, or names the cause
            source = file if isinstance(file, Path) else BytesIO(file.read_bytes())
            with Image.open(source, formats=_FORMATS) as image:
                return is_high_depth(image)
        return True

    distinct = create_progress_bar(dict.fromkeys(files), desc="Reading headers", delay=2)
    return validate_images(filter(needs_decoding, distinct))


def is_image_file(path: Path) -> bool:
    """Return whether the regular file `path` has an image suffix or an image signature."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    with translate_errors(path), path.open("rb") as file:
        return _IMAGE_SIGNATURE.match(file.read(512)) is not None


@contextmanager
def translate_errors(path: EncodedImage | str) -> Iterator[None]:
    """Raise any exception as a `UserError` that names the image by `path`."""
    try:
        yield
    except UnidentifiedImageError:
        reason = f"it is empty, corrupt or not one of {', '.join(_FORMATS)}"
        raise UserError(f"Cannot read the image {path}: {reason}.") from None
    except Exception as error:  # Pillow's parsers raise arbitrary types on malformed input
        raise UserError(f"Cannot read the image {path}: {str(error) or repr(error)}") from error


def _decode_file[Result](
    encoded: EncodedImage | bytes, min_side: int | None, convert: Callable[[_DecodedImage], Result]
) -> Result:
    """Return `convert` of the decoded image, which is freed before the next large one is read."""
    source = encoded if isinstance(encoded, Path | bytes) else encoded.read_bytes()
    try:
        return _decode_source(source, min_side, convert)
    except (Image.DecompressionBombError, MemoryError):
        raise
    except Exception:
        # Pillow parses optional metadata while it opens a file, and fails if that is malformed.
        with source.open("rb") if isinstance(source, Path) else BytesIO(source) as file:
            if not _IMAGE_SIGNATURE.match(start := file.read(512)):
                raise
            content, exif = strip_metadata(start + file.read())
    return _decode_source(content, min_side, convert, exif)


def _decode_source[Result](
    source: Path | bytes,
    min_side: int | None,
    convert: Callable[[_DecodedImage], Result],
    exif: bytes = b"",
) -> Result:
    def open_image() -> ImageFile.ImageFile:
        return Image.open(source if isinstance(source, Path) else BytesIO(source), formats=_FORMATS)

    def decode(image: ImageFile.ImageFile) -> Result:
        with closing(image):  # frees the pixels, unlike the image's own context manager
            samples = load_samples(image, open_image)
            if exif:
                image.info["exif"] = exif
            return convert(_DecodedImage(image, samples, get_transpose(image)))

    with open_image() as image:
        full_size = image.size
        if min_side:
            image.draft(None, (min_side, min_side))
        if image.size != full_size:
            image.info[IS_REDUCED_KEY] = True
        # libjpeg keeps the coefficients of a whole progressive image, at any output size.
        width, height = full_size if image.info.get("progressive") else image.size
        return run_decoder(partial(decode, image), width * height)


def _convert_to_rgb(
    decoded: _DecodedImage, pixel_max: float | None, background_colour: str, min_side: int | None
) -> Image.Image:
    image = decoded.image
    if decoded.samples is not None:
        image = scale_samples(decoded.samples, pixel_max)
        if image.mode == "RGB" and pixel_max in (None, 65535):
            image = decoded.image  # the same pixels, with the PNG's transparent colour
    factor = min(min(image.size) // min_side, _MAX_REDUCTION) if min_side else 1
    if factor > 1 and image.width * image.height >= LARGE_PIXEL_COUNT:
        image = _reduce_in_strips(image, factor, background_colour)
    else:
        image = _fill_background(image, background_colour)
    return image if decoded.transpose is None else image.transpose(decoded.transpose)


def _fill_background(image: Image.Image, colour: str) -> Image.Image:
    """Return an RGB copy of `image`, over `colour` where it is transparent."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA"))
    return image.convert("RGB")


def _reduce_in_strips(image: Image.Image, factor: int, background_colour: str) -> Image.Image:
    """Return `_fill_background` of `image`, smaller by `factor`, with no copy at full size."""
    reduced = Image.new("RGB", (ceil(image.width / factor), ceil(image.height / factor)))
    for top in range(0, reduced.height, _STRIP_HEIGHT):
        bottom = min(factor * (top + _STRIP_HEIGHT), image.height)
        strip = image.crop((0, factor * top, image.width, bottom))
        reduced.paste(_fill_background(strip, background_colour).reduce(factor), (0, top))
    reduced.info[IS_REDUCED_KEY] = True
    return reduced
