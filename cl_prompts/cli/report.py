"""`clprompts report`."""

from pathlib import Path

import click

import cl_prompts
from cl_prompts.cli import options


@click.command()
@click.argument("runs", nargs=-1, required=True, type=options.EXISTING_DIRECTORY)
@click.option("--out", default="report", show_default=True, type=options.DIRECTORY)
@click.option(
    "--column",
    "columns",
    metavar="SCORE",
    multiple=True,
    help="A column of the main table, such as final_accuracy. Repeatable.",
)
@click.option(
    "--name",
    "names",
    type=(str, str),
    metavar="NAME DISPLAY_NAME",
    multiple=True,
    help="The display name of a strategy, row, data set or column. Repeatable.",
)
def report(
    runs: tuple[Path, ...], out: Path, columns: tuple[str, ...], names: tuple[tuple[str, str], ...]
) -> None:
    """Write a page, tables and figures that compare RUNS.

    Each of RUNS is a run directory, or a directory with runs at any depth below it.
    """
    click.echo(cl_prompts.report(runs, out, columns=columns, names=dict(names)))
