"""The reduced decoding of large images, against Pillow's full decoding."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from cl_prompts import recipes
from cl_prompts.data import decoding_threads, images
from cl_prompts.data.collection import Sample
from cl_prompts.data.images import read_image, validate_images
from cl_prompts.data.loading.cache import ImageCache
from cl_prompts.data.loading.loader import ImageLoader, map_images
from cl_prompts.data.loading.pipeline import ImagePipeline

SIZE = 32


def draw_image(width, height):
    """Return a smooth image with no symmetry."""
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def build_pipeline(is_training=False, **overrides):
    overrides = {"test_crop": 1.0, "augment": "resized-crop"} | overrides
    settings = recipes.resolve_settings("coda", "folder", overrides)
    return ImagePipeline(SIZE, settings, settings if is_training else None)


@pytest.fixture
def small_limits(monkeypatch):
    """Treat images of 10,000 pixels as large, and those of 40,000 as huge."""
    for module in (images, decoding_threads):
        monkeypatch.setattr(module, "LARGE_PIXEL_COUNT", 10_000)
    monkeypatch.setattr(decoding_threads, "_HUGE_PIXEL_COUNT", 40_000)


@pytest.mark.parametrize(
    ("name", "height", "expected_height"),
    [("a.jpg", 127, 127), ("a.jpg", 128, 64), ("a.jpg", 600, 75), ("a.png", 600, 600)],
)
def test_only_a_jpeg_of_four_times_the_input_is_reduced(name, height, expected_height):
    draw_image(800, height).save(name)
    assert read_image(Path(name), min_side=build_pipeline().min_side).height == expected_height


@pytest.mark.parametrize("orientation", [1, 6])
def test_prediction_and_evaluation_share_a_close_approximation(orientation):
    exif, path, pipeline = Image.Exif(), Path("a.jpg"), build_pipeline()
    exif[0x0112] = orientation
    draw_image(803, 601).save(path, exif=exif, quality=95)
    from_path, from_bytes = map_images(torch.clone, [path, path.read_bytes()], 2, pipeline)
    ((evaluated, _, _),) = ImageLoader([Sample(path, 0, "")], pipeline, [[0]], ImageCache(0))
    assert from_path.equal(from_bytes) and from_path.equal(evaluated[0])
    with Image.open(path) as image:
        expected = pipeline(ImageOps.exif_transpose(image))
    assert 0 < (from_path - expected).abs().mean() < 0.015


def test_view_transforms_get_the_full_image():
    draw_image(400, 300).save(path := Path("a.jpg"))
    arguments = [path], 1, build_pipeline(), lambda image: torch.tensor(image.size)
    (size,) = map_images(lambda _, sizes: sizes, *arguments)
    assert size.tolist() == [400, 300]


@pytest.mark.parametrize("min_crop_area", [0.02, 0.08, 0.7])
def test_reduction_enlarges_no_training_crop(min_crop_area):
    pipeline = build_pipeline(is_training=True, min_crop_area=min_crop_area)
    image = pipeline.resize_image(draw_image(1100, 1100))
    assert image.height <= 550
    assert min(min(pipeline.draw_crop(*image.size)[2:4]) for _ in range(300)) >= SIZE


def test_reduced_jpeg_is_cached_for_training():
    draw_image(400, 300).save(path := Path("a.jpg"))
    pipeline = build_pipeline(is_training=True)
    loader = ImageLoader([Sample(path, 0, "")], pipeline, [[(0, 1)]], ImageCache(10**6))
    ((first, _, _),) = loader
    path.unlink()
    assert next(iter(loader))[0].equal(first)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "1", "I;16"])
def test_large_png_equals_the_reduced_full_image(mode, small_limits):
    image = draw_image(331, 203)
    if mode.endswith("A"):
        image.putalpha(image.getchannel("R"))
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    image.convert(mode).save(path := Path("a.png"), **{"transparency": 100} if mode == "P" else {})
    assert np.array_equal(read_image(path, min_side=64), read_image(path).reduce(3))


@pytest.mark.parametrize(("name", "options"), [("a.png", {}), ("a.jpg", {"progressive": True})])
def test_huge_images_are_decoded_on_one_thread(name, options, small_limits, monkeypatch):
    draw_image(400, 300).save(path := Path(name), **options)
    threads, load = set(), ImageFile.ImageFile.load

    def record_thread(image):
        threads.add(threading.current_thread())
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", record_thread)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: read_image(path, min_side=16), range(16)))
    validate_images([path])
    assert len(threads) == 1
