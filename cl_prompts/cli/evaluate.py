"""`clprompts evaluate` and `clprompts calibrate`."""

import json
from pathlib import Path
from typing import Any

import click

import cl_prompts
from cl_prompts.cli import options


@click.command()
@click.argument("model", type=options.EXISTING_DIRECTORY)
@click.argument("images", type=options.EXISTING_PATH)
@options.label
@click.option(
    "--out",
    metavar="DIR|FILE.html",
    type=click.Path(path_type=Path),
    help="Write a page with the confusion matrix and the worst mistakes.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@options.batch_size
@options.pixel_max
@options.device
@options.precision
@options.declare_load_options
def evaluate(
    model: Path,
    images: Path,
    label: str | None,
    out: Path | None,
    as_json: bool,
    batch_size: int | None,
    pixel_max: float | None,
    **flags: Any,
) -> None:
    """Score MODEL on IMAGES, which has one subdirectory per class, or is a CSV or Parquet table."""
    from cl_prompts.reporting.evaluation.tables import format_report

    classifier = cl_prompts.load(model, **options.convert_load_options(flags))
    if pixel_max is not None:
        classifier = classifier.with_pixel_max(pixel_max)
    report = classifier.evaluate(images, label=label, out=out, batch_size=batch_size)
    click.echo(json.dumps(report) if as_json else format_report(report))


@click.command()
@click.argument("model", type=options.EXISTING_DIRECTORY)
@click.argument("images", type=options.EXISTING_PATH)
@options.label
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@options.batch_size
@options.device
@options.declare_load_options
def calibrate(
    model: Path,
    images: Path,
    label: str | None,
    as_json: bool,
    batch_size: int | None,
    **flags: Any,
) -> None:
    """Set the temperature and known threshold of MODEL from IMAGES that it has not learned.

    IMAGES has one subdirectory per class, or is a CSV or Parquet table. Use images like those that
    MODEL will classify.
    """
    arguments = options.convert_load_options(flags)
    result = cl_prompts.calibrate(model, images, label=label, batch_size=batch_size, **arguments)
    text = (
        f"Calibrated on {result['images']:,} images: temperature {result['temperature']:.4g}, "
        f"known threshold {result['known_threshold']:.4g}."
    )
    click.echo(json.dumps(result) if as_json else text)
