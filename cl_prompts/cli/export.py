"""`clprompts export`."""

from pathlib import Path
from typing import Any

import click

import cl_prompts
from cl_prompts.cli import options
from cl_prompts.utils.console import escape_unprintable


@click.command()
@click.argument("model", type=options.EXISTING_DIRECTORY)
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["onnx", "pt2", "timm"]),
    help="timm writes a directory.  [default: the suffix of OUT]",
)
@click.option("--int8", is_flag=True, help="For ONNX, quantize the backbone's linear layers.")
@click.option("--linear-head", is_flag=True, help="Replace a qda head by lda, as timm requires.")
@options.declare_load_options
def export(
    model: Path, out: Path, format_name: str | None, int8: bool, linear_head: bool, **flags: Any
) -> None:
    """Write MODEL, with its backbone, to the new path OUT. It then runs without clprompts."""
    classifier = cl_prompts.load(model, device="cpu", **options.convert_load_options(flags))
    path = classifier.export(out, format_name, int8=int8, linear_head=linear_head)
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    click.echo(f"Wrote {escape_unprintable(str(path))} ({size / 1e6:.1f} MB)")
