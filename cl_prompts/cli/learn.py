"""`clprompts learn`."""

import json
from pathlib import Path
from typing import Any

import click

import cl_prompts
from cl_prompts.cli import options


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("images", type=options.EXISTING_PATH)
@options.label
@click.option("--strategy", metavar="NAME", help="For a new model.  [default: coda-lora]")
@options.backbone
@options.head
@options.declare_setting("--epochs", type=int)
@options.device
@options.precision
@options.assignments
@options.no_download
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def learn(
    model: Path,
    images: Path,
    label: str | None,
    strategy: str | None,
    assignments: tuple[str, ...],
    no_download: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Create or update the directory MODEL from IMAGES.

    IMAGES has one subdirectory per class, or is a CSV or Parquet table. Classes may be new or
    known. The images of earlier updates are not required.
    """
    from cl_prompts.reporting.console import format_update_report

    arguments = options.merge_settings(assignments, flags)
    arguments |= {"strategy": strategy, "label": label, "download": not no_download}
    report = cl_prompts.learn(model, images, **arguments)
    click.echo(json.dumps(report) if as_json else format_update_report(report, str(model)))
