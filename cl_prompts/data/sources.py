"""Encoded images: files, and images that are embedded in another file."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cl_prompts.utils.io import compute_sha256


class EmbeddedImage(ABC):
    """An encoded image inside another file. It is hashable, and `str` gives its location."""

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Return the contents that the image would have as a file."""


EncodedImage = Path | EmbeddedImage


def hash_image(image: EncodedImage) -> str:
    """Return the SHA-256 hex digest of the bytes of `image`."""
    if isinstance(image, Path):
        return compute_sha256(image)
    return hashlib.sha256(image.read_bytes()).hexdigest()


def hash_images(images: Iterable[EncodedImage]) -> dict[EncodedImage, str]:
    """Return `hash_image` of each of `images`, by image."""
    distinct = list(dict.fromkeys(images))
    with ThreadPoolExecutor() as pool:
        return dict(zip(distinct, pool.map(hash_image, distinct), strict=True))
