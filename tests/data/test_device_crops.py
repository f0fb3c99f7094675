"""The batched crops of `DeviceImageCache`, against Pillow and on the simulated accelerator."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from cl_prompts import recipes
from cl_prompts.data.collection import Sample
from cl_prompts.data.loading.cache import DeviceImageCache, ImageCache
from cl_prompts.data.loading.device_crops import crop_batch
from cl_prompts.data.loading.loader import ImageLoader
from cl_prompts.data.loading.pipeline import Crop, ImagePipeline
from tests.simulated_accelerator import DEVICE_TYPE, SimulatedTensor, register_backend

SIZE = 16


class OperationCounter(TorchDispatchMode):
    """Counts the operations that have an argument on the simulated accelerator."""

    operation_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operation_count += SimulatedTensor in types
        return operator(*args, **kwargs or {})


def build_pipeline(augment, interpolation):
    overrides = {"augment": augment, "interpolation": interpolation, "test_crop": 0.8, "flip": True}
    settings = recipes.resolve_settings("coda", "folder", overrides)
    return ImagePipeline(SIZE, settings, settings)


def measure_loading(augment, interpolation, batch_size):
    """Return the operation counts of a cache miss and a hit, host reads, and the largest error."""
    rng = np.random.default_rng(batch_size)
    shapes = rng.integers(5, 200, (batch_size, 2))
    samples = [Sample(rng.integers(256, size=(*s, 3), dtype=np.uint8), 0, "") for s in shapes]
    arguments = samples, build_pipeline(augment, interpolation), [[*enumerate(range(batch_size))]]
    cache, counts = DeviceImageCache(10**8, torch.device(DEVICE_TYPE, 0)), []
    SimulatedTensor.host_read_count = 0
    for _ in ("miss", "hit"):
        with OperationCounter() as counter:
            ((actual, _, _),) = ImageLoader(*arguments, cache)
        counts.append(counter.operation_count)
    host_read_count = SimulatedTensor.host_read_count
    ((expected, _, _),) = ImageLoader(*arguments, ImageCache(0))
    assert actual.device.type == DEVICE_TYPE
    return counts, host_read_count, float((actual.cpu() - expected).abs().max())


@pytest.fixture(scope="module")
def simulator():
    with ProcessPoolExecutor(1, get_context("spawn"), register_backend) as process:
        yield process


@pytest.mark.parametrize(
    ("augment", "interpolation", "tolerance"),
    [("crop", "bilinear", 0), ("resized-crop", "bilinear", 2.1), ("resized-crop", "bicubic", 2.1)],
)
def test_operation_count_is_independent_of_the_batch_size(
    augment, interpolation, tolerance, simulator
):
    futures = [simulator.submit(measure_loading, augment, interpolation, n) for n in (2, 7, 40)]
    counts, host_read_counts, errors = zip(*(future.result() for future in futures), strict=True)
    assert counts[0] == counts[1] == counts[2]
    assert 0 < counts[0][1] < counts[0][0] < 200
    assert host_read_counts == (0, 0, 0)
    assert max(errors) <= tolerance / 255


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "boxes",
    [[(0, 0, 90, 70), (89, 69, 1, 1), (3, 5, SIZE, SIZE), (80, 0, 10, 70)], [(87, 68, 3, 2)]],
    ids=["mixed", "tiny"],
)
def test_extreme_boxes_equal_pillow(boxes, interpolation):
    pixels = np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8)
    crops = [Crop(*box, is_flipped) for box in boxes for is_flipped in (False, True)]
    images, pipeline = (
        [torch.tensor(pixels).flatten()],
        build_pipeline("resized-crop", interpolation),
    )
    batch = crop_batch(images * len(crops), [70] * len(crops), crops, pipeline, torch.tensor)
    for actual, (top, left, height, width, is_flipped) in zip(batch, crops, strict=True):
        part = Image.fromarray(pixels[top : top + height, left : left + width])
        expected = np.asarray(part.resize((SIZE, SIZE), Image.Resampling[interpolation.upper()]))
        errors = abs(
            255 * actual.permute(1, 2, 0).numpy() - expected[:, :: -1 if is_flipped else 1]
        )
        assert errors.max() < 2.1
        assert errors.mean() < 0.1
