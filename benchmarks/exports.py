"""Exports in minimal environments: python -m benchmarks.exports MODEL GROCERY ENVIRONMENTS

GROCERY is Grocery Store's dataset/. ENVIRONMENTS has the virtual environments onnx/ (onnxruntime
and Pillow), torch/ and timm/. Each runs the code in docs/export.md, in a new process. torch cannot
decode images, so it reads crops that were decoded beforehand. Cold start is from the start of a
process to its exit after one image, with the files in the page cache. For timm, a `qda` head is
replaced by `lda`, so only a model with a linear head can have the same labels.
"""

import json
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import click

import cl_prompts
from benchmarks.grocery import list_split
from cl_prompts.api.export.graph import build_metadata
from cl_prompts.cli.options import EXISTING_DIRECTORY

_PAGE = (Path(__file__).parents[1] / "docs/export.md").read_text(encoding="utf-8")
_READ_PIXELS, _RUN_ONNX, _RUN_PT2, _RUN_TIMM = re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)
_READ_CROP = "def read_pixels(path, metadata):\n    return open(path, 'rb').read()\n"
_DRIVER = """
import importlib.util, itertools, json, sys, time

assert importlib.util.find_spec("cl_prompts") is None
paths, start_time = json.load(sys.stdin), time.perf_counter()
labels = [label for batch in itertools.batched(paths, 16) for label in classify(batch)]
print(json.dumps([labels, time.perf_counter() - start_time]))
"""
# By title: the environment, the export's path and options, and the code that runs it.
_VARIANTS = {
    "onnx": ("onnx", "shop.onnx", {}, _READ_PIXELS + _RUN_ONNX),
    "int8": ("onnx", "shop.onnx", {"int8": True}, _READ_PIXELS + _RUN_ONNX),
    "pt2": ("torch", "shop.pt2", {}, _READ_CROP + _RUN_PT2),
    "timm": ("timm", "shop-timm", {"format": "timm", "linear_head": True}, _RUN_TIMM),
}


def run_export(
    python: Path, code: str, paths: list[Path], directory: Path
) -> tuple[list[str], float, float]:
    """Return the labels of `paths`, and the seconds spent on them and in the whole process."""
    command, start_time = [python, "-I", "-c", code + _DRIVER], perf_counter()
    text = json.dumps(list(map(str, paths)))
    output = subprocess.check_output(command, input=text, text=True, cwd=directory)
    return *json.loads(output), perf_counter() - start_time


def write_crops(paths: list[Path], metadata: dict[str, object], directory: Path) -> list[Path]:
    """Write the documented `read_pixels` of each of `paths` to a file in `directory`."""
    exec(_READ_PIXELS, namespace := {})
    crops = [directory / f"{index}.rgb" for index in range(len(paths))]
    for path, crop in zip(paths, crops, strict=True):
        crop.write_bytes(namespace["read_pixels"](path, metadata))
    return crops


@click.command(help=__doc__)
@click.argument("model", type=EXISTING_DIRECTORY)
@click.argument("grocery", type=EXISTING_DIRECTORY)
@click.argument("environments", type=EXISTING_DIRECTORY)
@click.option("--split", type=click.Choice(["val", "test"]), default="test")
@click.option("--stride", default=1, help="Use only every Nth image.")
@click.option("--only", type=click.Choice(_VARIANTS), multiple=True)
def main(
    model: Path, grocery: Path, environments: Path, split: str, stride: int, only: tuple[str, ...]
) -> None:
    classifier = cl_prompts.load(model, device="cpu", precision="fp32")
    paths, true_names = map(list, zip(*list_split(grocery, split)[::stride], strict=True))
    known = [index for index, name in enumerate(true_names) if name in classifier.class_names]
    start_time = perf_counter()
    expected = classifier.predict(paths)

    def print_row(title: str, labels: list[str], seconds: float, other_cells: str) -> None:
        same_count = sum(map(str.__eq__, labels, expected))
        accuracy = sum(labels[index] == true_names[index] for index in known) / len(known)
        cells = f"{same_count} of {len(paths)} | {accuracy:.2%} | {len(paths) / seconds:.1f}"
        click.echo(f"| {title} | {cells} | {other_cells} |")

    click.echo("| Format | Same labels | Accuracy | Images/s | Cold start, s | MB |")
    click.echo("|---" * 6 + "|")
    print_row("`predict`", expected, perf_counter() - start_time, "- | -")
    for title in only or _VARIANTS:
        environment, name, options, code = _VARIANTS[title]
        python = environments.absolute() / environment / "bin/python"
        with TemporaryDirectory() as temporary:
            directory, inputs = Path(temporary), paths
            classifier.export(directory / name, **options)
            size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
            if code.startswith(_READ_CROP):
                metadata = build_metadata(classifier.model, classifier.transform)
                inputs = write_crops(paths, metadata, directory)
            labels, seconds, _ = run_export(python, code, inputs, directory)
            cold_start = run_export(python, code, inputs[:1], directory)[2]
        print_row(title, labels, seconds, f"{cold_start:.1f} | {size / 1e6:.1f}")


if __name__ == "__main__":
    main()
