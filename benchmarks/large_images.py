"""The time and peak memory of large photos, beside decoding each in full with Pillow."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import batched, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import click
import numpy as np
import torch
from PIL import Image

import cl_prompts
from cl_prompts.api.classifier import Classifier
from cl_prompts.data.images import read_image
from cl_prompts.data.layout.splits import iterate_images
from cl_prompts.utils.devices import get_peak_memory_mb

PHOTO_COUNT = 8
NOISE_LEVELS = 6  # a camera's noise is most of a JPEG's bytes, and of its reduced decoding time
FORMATS = {
    "jpeg": ("jpg", "RGB", {"quality": 90}),
    "progressive": ("jpg", "RGB", {"quality": 90, "progressive": True}),
    "png": ("png", "RGB", {"compress_level": 1}),
    "rgba": ("png", "RGBA", {"compress_level": 1}),
}


def write_photos(sources: list[Path], directory: Path, width: int, format_name: str) -> list[Path]:
    """Write `sources` to two classes in `directory`, enlarged to `width` at 4:3, with noise."""
    suffix, mode, options = FORMATS[format_name]
    height, paths = width * 3 // 4, []
    noise = np.random.default_rng(0).integers(2 * NOISE_LEVELS, size=(height, width, 1), dtype="u1")
    for index, source in enumerate(sources):
        image = read_image(source).point(lambda value: min(value, 255 - 2 * NOISE_LEVELS))
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) + noise
        paths.append(directory / f"class-{index % 2}" / f"{index}.{suffix}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).convert(mode).save(paths[-1], **options)
    return paths


@torch.no_grad()
def predict_in_full(classifier: Classifier, paths: list[Path]) -> torch.Tensor:
    """Return the logits of `paths` from a full decode of each, on a thread per core."""

    def read_pixels(path: Path) -> torch.Tensor:
        with Image.open(path) as image:
            return classifier.transform(image if image.mode == "RGB" else image.convert("RGB"))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        batches = batched(pool.map(read_pixels, paths), 32)
        return torch.cat([classifier.model(torch.stack(batch)) for batch in batches])


def print_speed(model: Path, paths: list[Path], rounds: int) -> None:
    """Print the median wall and CPU time per image of both decoders, in alternation."""
    classifier = cl_prompts.load(model, device="cpu")
    functions = {"predict": classifier.logits, "full decode": partial(predict_in_full, classifier)}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in functions}
    logits = [function(paths) for function in functions.values()]  # also the warm-up
    for _ in range(rounds):
        for name, function in functions.items():
            wall_start, cpu_start = perf_counter(), process_time()
            function(paths)
            times[name].append((perf_counter() - wall_start, process_time() - cpu_start))
    for name, pairs in times.items():
        wall_ms, cpu_ms = (1000 * median(each) / len(paths) for each in zip(*pairs, strict=True))
        click.echo(f"  {name}: {wall_ms:.0f} ms wall, {cpu_ms:.0f} ms CPU per image")
    equal_count = int((logits[0].argmax(1) == logits[1].argmax(1)).sum())
    click.echo(f"  {equal_count} of {len(paths)} labels are equal")


def measure_peak_mb(job: str, model: Path, paths: list[Path], core_count: int) -> float:
    """Run `job` with the thread counts of `core_count` cores. Call it in a new process."""
    os.cpu_count = os.process_cpu_count = lambda: core_count
    torch.set_num_threads(core_count)
    classifier = cl_prompts.load(model, device="cpu")
    if job == "predict":
        classifier.logits(paths)
    elif job == "learn":
        classifier.learn(paths[0].parents[1])
    else:
        predict_in_full(classifier, paths)
    return get_peak_memory_mb(torch.device("cpu"))


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--format", "format_name", type=click.Choice(list(FORMATS)), default="jpeg")
@click.option("--cores", "core_counts", type=int, multiple=True, default=[2, 8])
@click.option("--rounds", default=3)
@click.option("--speed-width", default=4000, help="Pixels. The default is 12 megapixels.")
@click.option("--memory-width", default=8000, help="Pixels. The default is 48 megapixels.")
def main(
    model: Path,
    images: Path,
    format_name: str,
    core_counts: list[int],
    rounds: int,
    speed_width: int,
    memory_width: int,
) -> None:
    """Measure MODEL, which is not changed, on eight enlarged images of the directory IMAGES."""
    sources = list(islice(iterate_images(images), PHOTO_COUNT))
    # On Linux, a spawned process would inherit this one's peak memory.
    context = multiprocessing.get_context("forkserver")
    with TemporaryDirectory() as directory:
        paths = write_photos(sources, Path(directory, "speed"), speed_width, format_name)
        size_mb = median(path.stat().st_size for path in paths) / 1e6
        click.echo(f"{format_name}, {speed_width} px wide, {size_mb:.1f} MB each:")
        print_speed(model, paths, rounds)
        paths = write_photos(sources, Path(directory, "memory"), memory_width, format_name)
        click.echo(f"{format_name}, {memory_width} px wide, peak memory:")
        for core_count in core_counts:
            for job in ("predict", "learn", "full decode"):
                with ProcessPoolExecutor(1, context) as process:
                    peak_mb = process.submit(
                        measure_peak_mb, job, model, paths, core_count
                    ).result()
                click.echo(f"  {job}, {core_count} cores: {peak_mb:,.0f} MB")


if __name__ == "__main__":
    main()
