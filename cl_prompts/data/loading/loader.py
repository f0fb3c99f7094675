"""Batches of samples for training and evaluation, and of a caller's images for prediction."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from cl_prompts.data.collection import Sample
from cl_prompts.data.images import IS_REDUCED_KEY
from cl_prompts.data.inputs import ImageInput, read_input
from cl_prompts.data.loading.cache import ImageCache
from cl_prompts.data.loading.pipeline import ImagePipeline
from cl_prompts.data.loading.prefetch import prefetch_batches
from cl_prompts.data.loading.samplers import SeededIndex
from cl_prompts.utils.errors import UserError


@dataclass
class ImageLoader:
    """Yields [images, labels, task labels of 0] of `samples`, with the same crops on any device.

    `batches` is a batch sampler of indices, or of `SeededIndex` if `pipeline` augments. With no
    `thread_count`, images are decoded between passes, as a model on the CPU needs every core.
    """

    samples: Sequence[Sample]
    pipeline: ImagePipeline
    batches: Any
    cache: ImageCache
    thread_count: int | None = None

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Tensor]]:
        is_seeded = self.pipeline.augmentation is not None
        batches: list[list[SeededIndex]] = [
            batch if is_seeded else [(index, 0) for index in batch] for batch in self.batches
        ]
        samples = [[self.samples[index] for index, _ in batch] for batch in batches]
        with ThreadPoolExecutor(self.thread_count or torch.get_num_threads()) as pool:
            fetched = (self.cache.fetch_images(each, self.pipeline, pool) for each in samples)
            decoded = prefetch_batches(fetched) if self.thread_count else fetched
            for images, batch in zip(decoded, batches, strict=True):
                crops = []
                with torch.random.fork_rng(devices=[]):
                    for image, (_, seed) in zip(images, batch, strict=True):
                        torch.default_generator.manual_seed(seed)
                        crops.append(self.pipeline.draw_crop(image.height, image.width))
                pixels = self.cache.crop_images(images, crops, self.pipeline)
                labels = self.cache.upload([self.samples[index].label for index, _ in batch])
                yield [pixels, labels, torch.zeros_like(labels)]


def map_images(
    function: Callable[..., Tensor],
    sources: Sequence[ImageInput],
    batch_size: int,
    pipeline: ImagePipeline,
    *transforms: Callable[[Image], Tensor],
) -> Iterator[Tensor | UserError]:
    """Yield the row of `function`'s result for each of `sources`, or the error in reading it.

    `function` gets one batch from `pipeline` and one from each of `transforms`, which get the
    image at its full size.
    """

    def read_source(index: int) -> list[Tensor] | UserError:
        read = partial(read_input, sources[index], index, pipeline.preprocessing.pixel_max)
        try:
            image = read(pipeline.min_side)
            original = read(None) if transforms and IS_REDUCED_KEY in image.info else image
        except UserError as error:
            return error
        return [pipeline(image), *(transform(original) for transform in transforms)]

    with ThreadPoolExecutor() as pool:
        indices = batched(range(len(sources)), batch_size)
        batches = (list(pool.map(read_source, batch)) for batch in indices)
        for batch in prefetch_batches(batches):
            inputs = [each for each in batch if isinstance(each, list)]
            rows = iter(function(*map(torch.stack, zip(*inputs, strict=True))) if inputs else ())
            for each in batch:
                yield next(rows) if isinstance(each, list) else each
