"""Decoded images, kept for later passes on the host or on an accelerator."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from cl_prompts.data.collection import Sample
from cl_prompts.data.images import IS_REDUCED_KEY, read_image
from cl_prompts.data.loading.device_crops import crop_batch
from cl_prompts.data.loading.pipeline import Crop, ImagePipeline
from cl_prompts.utils.devices import copy_to_device


class DecodedImage(NamedTuple):
    """The result of `ImagePipeline.resize_image`, with its `height` and `width`."""

    pixels: Any  # a PIL image on the host, or flattened uint8 [height, width, 3] on an accelerator
    height: int
    width: int
    is_worth_caching: bool = True


@dataclass
class ImageCache:
    """Decodes and crops on the host, and keeps up to `capacity_bytes` of large files, resized."""

    capacity_bytes: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leave the images out of a copy or a pickle."""
        return type(self), (self.capacity_bytes, self.device)

    def clear(self) -> None:
        """Drop all images."""
        self._images: dict[object, DecodedImage] = {}
        self._used_bytes = 0

    def fetch_images(
        self, samples: Sequence[Sample], pipeline: ImagePipeline, pool: Executor
    ) -> list[DecodedImage]:
        """Return the images of `samples`. Those that are not cached are decoded in `pool`."""
        key = pipeline.resize_key
        missing = [sample for sample in samples if (sample, key) not in self._images]
        decoded = self._transfer(list(pool.map(lambda s: self._decode(s, pipeline), missing)))
        images = dict(zip(missing, decoded, strict=True))
        for sample, image in images.items():
            size = 3 * image.height * image.width
            if image.is_worth_caching and self._used_bytes + size <= self.capacity_bytes:
                self._images[sample, key] = image
                self._used_bytes += size
        return [images.get(sample) or self._images[sample, key] for sample in samples]

    def crop_images(
        self, images: Sequence[DecodedImage], crops: Sequence[Crop], pipeline: ImagePipeline
    ) -> Tensor:
        """Return the `crops` of `images` as [batch, 3, size, size] in [0, 1]."""
        return torch.stack(list(map(pipeline.apply_crop, (i.pixels for i in images), crops)))

    def upload(self, values: Any) -> Tensor:
        """Copy `values` to `device` without waiting for it."""
        tensor = torch.as_tensor(values)
        pinned = tensor.pin_memory() if self.device.type == "cuda" else tensor
        return copy_to_device(pinned, self.device)

    def _decode(self, sample: Sample, pipeline: ImagePipeline) -> DecodedImage:
        pixel_max = pipeline.preprocessing.pixel_max
        original = read_image(sample.source, pixel_max, min_side=pipeline.min_side)
        image: Image = pipeline.resize_image(original)
        is_reduced = IS_REDUCED_KEY in original.info or original.width > 1.5 * image.width
        return DecodedImage(image, image.height, image.width, is_worth_caching=is_reduced)

    def _transfer(self, images: list[DecodedImage]) -> list[DecodedImage]:
        return images


class DeviceImageCache(ImageCache):
    """Keeps any image on `device` in 8 bits, and crops it there."""

    def crop_images(
        self, images: Sequence[DecodedImage], crops: Sequence[Crop], pipeline: ImagePipeline
    ) -> Tensor:
        pixels, widths = [image.pixels for image in images], [image.width for image in images]
        return crop_batch(pixels, widths, crops, pipeline, self.upload)

    def _decode(self, sample: Sample, pipeline: ImagePipeline) -> DecodedImage:
        image = super()._decode(sample, pipeline)
        return DecodedImage(np.asarray(image.pixels), image.height, image.width)

    def _transfer(self, images: list[DecodedImage]) -> list[DecodedImage]:
        if not images:
            return []
        joined = self.upload(np.concatenate([image.pixels for image in images], axis=None))
        parts = joined.split([image.pixels.size for image in images])
        return [image._replace(pixels=part) for image, part in zip(images, parts, strict=True)]
