"""The image pipeline and its caches against torchvision. `DeviceImageCache` runs on the CPU."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms as T
from torchvision.transforms import functional as TF

from cl_prompts import recipes
from cl_prompts.data.collection import Sample
from cl_prompts.data.images import read_image
from cl_prompts.data.loading import cache
from cl_prompts.data.loading.cache import DeviceImageCache, ImageCache
from cl_prompts.data.loading.loader import ImageLoader
from cl_prompts.data.loading.pipeline import Crop, ImagePipeline
from cl_prompts.scenarios import load_benchmark
from cl_prompts.scenarios.dataset import get_dataset_source
from tests.builders import SIZE, build_small_strategy

CAPACITY_BYTES = 10**6
SHAPES = [(67, 101), (9, 7), (50, 50), (41, 23)]
SEEDED_INDICES = [(seed % len(SHAPES), seed) for seed in range(12)]
AUGMENTS = ["none", "crop", "resized-crop"]

parametrize_caches = pytest.mark.parametrize("cache_class", [ImageCache, DeviceImageCache])
parametrize_resizing = pytest.mark.parametrize(
    "resizing",
    [{}, {"squash": True}, {"interpolation": "bicubic"}, {"test_crop": 1.0, "flip": False}],
    ids=str,
)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Noise images, in which a crop that is off by one pixel has a large error."""
    directory, samples = tmp_path_factory.mktemp("noise"), []
    for index, shape in enumerate(SHAPES):
        pixels = np.random.RandomState(index).randint(64, 192, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(path := directory / f"{index}.png")
        samples.append(Sample(path, index, path.name))
    return samples


@pytest.fixture
def read_counts(monkeypatch):
    """The number of times that a cache has decoded each file."""
    counts = Counter()

    def read_and_count(path, pixel_max, **options):
        counts.update([path])
        return read_image(path, pixel_max, **options)

    monkeypatch.setattr(cache, "read_image", read_and_count)
    return counts


def build_pipeline(augment, **overrides):
    """Return the training pipeline of `augment`, or with None the evaluation pipeline."""
    overrides = {"augment": augment or "none", "test_crop": 0.8, "flip": True} | overrides
    settings = recipes.resolve_settings("coda", "folder", overrides)
    return ImagePipeline(SIZE, settings, settings if augment else None)


def build_torchvision_transform(augment, settings):
    side, mode = round(SIZE / settings.test_crop), T.InterpolationMode(settings.interpolation)
    resize = T.Resize((side, side) if settings.squash else side, mode)
    if augment == "resized-crop":
        steps = [T.RandomResizedCrop(SIZE, (settings.min_crop_area, 1), interpolation=mode)]
    else:
        steps = [resize, T.RandomCrop(SIZE) if augment == "crop" else T.CenterCrop(SIZE)]
    flips = [T.RandomHorizontalFlip()] if augment and settings.flip else []
    return T.Compose([*steps, *flips, T.ToTensor()])


def load_images(samples, pipeline, image_cache, seeded_indices=SEEDED_INDICES):
    indices = [index for index, _ in seeded_indices]
    batch = seeded_indices if pipeline.augmentation else indices
    ((images, labels, task_labels),) = ImageLoader(samples, pipeline, [batch], image_cache)
    assert labels.tolist() == [samples[index].label for index in indices]
    assert not task_labels.any()
    return images


def make_cached_strategy(backbone, capacity_bytes=CAPACITY_BYTES, **settings):
    strategy = build_small_strategy("coda", backbone, **settings)
    strategy.train_cache, strategy.test_cache = (DeviceImageCache(capacity_bytes) for _ in range(2))
    return strategy


def load_first_batch(strategy, dataset):
    strategy.adapted_dataset = dataset
    strategy.make_train_dataloader(shuffle=False)
    return next(iter(strategy.dataloader))


@parametrize_resizing
@pytest.mark.parametrize("augment", [None, *AUGMENTS])
def test_pipeline_and_host_cache_equal_torchvision(augment, resizing, samples):
    pipeline = build_pipeline(augment, **resizing)

    def transform_samples(transform):
        images = []
        for index, seed in SEEDED_INDICES:
            torch.manual_seed(seed)
            images.append(transform(read_image(samples[index].source)))
        return torch.stack(images)

    expected = transform_samples(build_torchvision_transform(augment, pipeline.preprocessing))
    assert transform_samples(pipeline).equal(expected)
    image_cache = ImageCache(CAPACITY_BYTES)
    for _ in ("miss", "hit"):
        assert load_images(samples, pipeline, image_cache).equal(expected)


@parametrize_resizing
@pytest.mark.parametrize("augment", [None, *AUGMENTS])
def test_device_cache_gives_the_host_crops_for_the_same_seeds(augment, resizing, samples):
    pipeline, image_cache = build_pipeline(augment, **resizing), DeviceImageCache(CAPACITY_BYTES)
    expected = load_images(samples, pipeline, ImageCache(0))
    tolerance = 2.1 / 255 if augment == "resized-crop" else 0  # a tie on each axis
    for _ in ("miss", "hit"):
        assert_close(load_images(samples, pipeline, image_cache), expected, atol=tolerance, rtol=0)


@parametrize_caches
def test_crop_depends_on_its_seed_and_not_on_the_batch(cache_class, samples):
    pipeline, rng_state = build_pipeline("resized-crop"), torch.get_rng_state()

    def load_batch(*seeded_indices):
        return load_images(samples, pipeline, cache_class(0), seeded_indices)

    batch = load_batch((0, 5), (2, 6), (3, 7))
    assert load_batch((2, 6), (3, 7)).equal(batch[1:])
    assert not load_batch((0, 8), (2, 9), (3, 10)).equal(batch)
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize(
    ("augment", "capacity_bytes", "cached_labels"),
    [
        ("crop", CAPACITY_BYTES, [0, 2]),
        ("crop", 2000, [0]),
        ("crop", 0, []),
        ("resized-crop", CAPACITY_BYTES, []),
    ],
)
def test_host_cache_stores_downscaled_images_up_to_its_capacity(
    augment, capacity_bytes, cached_labels, samples, read_counts
):
    pipeline, image_cache = build_pipeline(augment), ImageCache(capacity_bytes)
    indices = SEEDED_INDICES[: len(samples)]
    first, second = (load_images(samples, pipeline, image_cache, indices) for _ in range(2))
    assert first.equal(second)
    assert [each.label for each in samples if read_counts[each.source] == 1] == cached_labels


@parametrize_caches
def test_pipelines_with_different_resizing_can_share_a_cache(cache_class, samples):
    shared_cache = cache_class(CAPACITY_BYTES)
    pipelines = [build_pipeline(augment) for augment in (None, *AUGMENTS)]
    for pipeline in (*pipelines, build_pipeline(None, squash=True)):
        expected = load_images(samples, pipeline, cache_class(0))
        assert load_images(samples, pipeline, shared_cache).equal(expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_device_resized_crops_match_pillow_up_to_rounding(
    interpolation, backbone, image_directory, monkeypatch
):
    boxes = [(0, 0, 20, 24), (3, 5, 9, 11), (2, 1, SIZE, SIZE), (1, 2, 18, 7)]
    crops = [Crop(*box, is_flipped) for box in boxes for is_flipped in (False, True)]
    remaining_crops = iter(crops)
    monkeypatch.setattr(ImagePipeline, "draw_crop", lambda *_: next(remaining_crops))
    settings = {"data": image_directory, "image_size": SIZE, "interpolation": interpolation}
    dataset = load_benchmark("folder", **settings).train_stream[0].dataset
    images, labels, _ = load_first_batch(make_cached_strategy(backbone), dataset)
    assert labels.tolist() == list(dataset.targets)[:8]
    samples, mode = get_dataset_source(dataset).samples[:8], T.InterpolationMode(interpolation)
    for actual, sample, (*box, is_flipped) in zip(images, samples, crops, strict=True):
        expected = TF.to_tensor(TF.resized_crop(read_image(sample.source), *box, [SIZE] * 2, mode))
        # Pillow resizes the tall box vertically first, so it rounds and clamps in the other order.
        tolerance = (1 if box[2] > 2 * box[3] else 0.1) / 255
        assert (actual - (expected.flip(2) if is_flipped else expected)).abs().mean() < tolerance


@pytest.mark.parametrize("capacity_bytes", [1, CAPACITY_BYTES])
def test_evaluation_batches_equal_the_dataset_items(capacity_bytes, backbone, stream):
    dataset = stream.test_stream[1].dataset.subset([4, 0, 3])
    strategy = make_cached_strategy(backbone, capacity_bytes)
    expected = list(dataset.collate_fn([dataset[index] for index in range(3)]))
    for _ in range(2):
        (batch,) = strategy.build_ordered_loader(dataset, strategy.test_cache)
        assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("augment", "crop_count"), [("none", 1), ("crop", 4)])
def test_training_batches_contain_the_dataset_crops(augment, crop_count, backbone, image_directory):
    settings = {"data": image_directory, "image_size": SIZE, "augment": augment, "flip": False}
    dataset = load_benchmark("folder", **settings).train_stream[0].dataset.subset([0] * 64)
    strategy = make_cached_strategy(backbone, batch_size=64)
    crops = load_first_batch(strategy, dataset)[0].unique(dim=0)
    assert len(crops) == crop_count
    assert crops.equal(torch.stack([image for image, *_ in dataset]).unique(dim=0))


def test_each_image_is_decoded_once_per_pipeline_and_never_pickled(backbone, stream, read_counts):
    strategy = make_cached_strategy(backbone, epochs=3)
    strategy.train(stream.train_stream[0])
    for _ in range(3):
        strategy.eval(stream.test_stream[0])
    # Training images: once for all epochs, and once for the head's statistics.
    assert Counter(read_counts.values()) == {2: 24, 1: 9}
    assert len(pickle.dumps(strategy.test_cache)) < 500


def test_dataset_with_a_custom_transform_bypasses_the_cache(backbone, stream):
    strategy, dataset = make_cached_strategy(backbone), stream.train_stream[0].dataset
    load_first_batch(strategy, dataset.eval().train())
    assert isinstance(strategy.dataloader, ImageLoader)
    black = dataset.replace_current_transform_group((lambda _: torch.zeros(3, SIZE, SIZE), None))
    assert not load_first_batch(strategy, black.train().subset(range(8)))[0].any()
    assert get_dataset_source(dataset.concat(black)) is None


def test_evaluation_crops_the_centre_224_of_256():
    pixels = np.zeros((256, 300, 3), np.uint8)
    pixels[16:240, 38:262] = 255
    settings = recipes.resolve_settings("coda", "folder", {"test_crop": 0.875})
    cropped = ImagePipeline(224, settings)(Image.fromarray(pixels))
    assert cropped.shape == (3, 224, 224)
    assert cropped.min() == 1


def test_vtab_resizes_without_cropping_and_fgvc_crops_224_of_256():
    pixels = np.zeros((256, 448, 3), np.uint8)
    pixels[..., 0] = np.arange(256)[:, None]
    pixels[:, :20, 1] = 255
    image = Image.fromarray(pixels)
    vtab, fgvc = (recipes.resolve_settings("vpt-deep", name, {}) for name in ("vtab", "fgvc"))
    resized = ImagePipeline(224, vtab, vtab)(image)
    assert resized.equal(TF.to_tensor(TF.resize(image, [224, 224])))
    assert resized[1, :, :9].min() == 1
    crops = [255 * ImagePipeline(224, fgvc, fgvc)(image)[0] for _ in range(8)]
    assert {round(float(crop.max() - crop.min())) for crop in crops} == {223}
    assert len({float(crop.min()) for crop in crops}) > 1
