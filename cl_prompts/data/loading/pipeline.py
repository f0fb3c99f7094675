"""The papers' transforms, in three stages: resize, draw a crop, apply it."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomCrop, RandomResizedCrop
from torchvision.transforms import functional as TF

from cl_prompts.settings import AugmentSettings, PreprocessSettings

_ASPECT_RATIOS = 3 / 4, 4 / 3
_MIN_OVERSAMPLING = 2


class Crop(NamedTuple):
    """A box in pixels, and whether to mirror it."""

    top: int
    left: int
    height: int
    width: int
    is_flipped: bool


@dataclass(frozen=True)
class ImagePipeline:
    """Maps a PIL image to a tensor [3, `size`, `size`] in [0, 1].

    With `augmentation` it is the training transform, which draws from torch's CPU generator.
    """

    size: int
    preprocessing: PreprocessSettings
    augmentation: AugmentSettings | None = None

    def __call__(self, image: Image) -> Tensor:
        image = self.resize_image(image)
        return self.apply_crop(image, self.draw_crop(image.height, image.width))

    @property
    def resize_key(self) -> tuple[object, ...]:
        """Equal for pipelines whose decoded and resized images are equal."""
        settings = self.preprocessing
        resizing = self.size, settings.test_crop, settings.squash, settings.interpolation
        return settings.pixel_max, self.min_side, *(() if self.crops_original else resizing)

    @property
    def crops_original(self) -> bool:
        """Whether crops are of any size, and `resize_image` only reduces a large image."""
        return self.augmentation is not None and self.augmentation.augment == "resized-crop"

    @property
    def min_side(self) -> int:
        """The side to which a large image may be reduced first. No crop is enlarged as a result."""
        if self.augmentation is None or not self.crops_original:
            return _MIN_OVERSAMPLING * self._resized_side
        min_crop_side = (self.augmentation.min_crop_area * min(_ASPECT_RATIOS)) ** 0.5
        return ceil(self.size * max(_MIN_OVERSAMPLING, 1 / min_crop_side))

    @property
    def _resized_side(self) -> int:
        return round(self.size / self.preprocessing.test_crop)

    def resize_image(self, image: Image) -> Image:
        """Apply the deterministic first stage to `image`."""
        if self.crops_original:
            factor = min(image.size) // self.min_side
            return image.reduce(factor) if factor > 1 else image
        side = self._resized_side
        return self._resize(image, [side, side] if self.preprocessing.squash else [side])

    def draw_crop(self, height: int, width: int) -> Crop:
        """Return the crop of a `resize_image` result of `height` and `width`."""
        settings, size, shape = self.augmentation, self.size, torch.empty(0, height, width)
        if settings is None or settings.augment == "none":
            box = round((height - size) / 2), round((width - size) / 2), size, size
        elif settings.augment == "crop":
            box = RandomCrop.get_params(shape, (size, size))
        else:
            box = RandomResizedCrop.get_params(shape, (settings.min_crop_area, 1.0), _ASPECT_RATIOS)
        return Crop(*box, is_flipped=bool(settings and settings.flip and torch.rand(1) < 0.5))

    def apply_crop(self, image: Image, crop: Crop) -> Tensor:
        """Return the `crop` of `image` as a tensor [3, size, size] in [0, 1]."""
        image = self._resize(TF.crop(image, *crop[:4]), [self.size, self.size])
        return TF.to_tensor(TF.hflip(image) if crop.is_flipped else image)

    def _resize(self, image: Image, size: list[int]) -> Image:
        return TF.resize(image, size, InterpolationMode(self.preprocessing.interpolation))
