"""`clprompts rename`, `remove` and `undo`."""

from pathlib import Path
from typing import Any

import click

import cl_prompts
from cl_prompts.cli import options
from cl_prompts.utils.console import escape_unprintable


@click.command()
@click.argument("model", type=options.EXISTING_DIRECTORY)
@click.argument("old")
@click.argument("new")
@click.option("--merge", is_flag=True, help="Merge OLD into the existing class NEW.")
@options.declare_load_options
def rename(model: Path, old: str, new: str, merge: bool, **flags: Any) -> None:
    """Rename the class OLD of MODEL to NEW. Put -- before a name that starts with a hyphen."""
    arguments = options.convert_load_options(flags)
    cl_prompts.rename(model, old, new, merge=merge, device="cpu", **arguments)
    click.echo(f"Merged {old!r} into {new!r}." if merge else f"Renamed {old!r} to {new!r}.")


@click.command()
@click.argument("model", type=options.EXISTING_DIRECTORY)
@click.argument("name", metavar="CLASS")
@click.option(
    "--purge",
    is_flag=True,
    help="Also delete the previous version, and erase the class from the history. No undo.",
)
@options.declare_load_options
def remove(model: Path, name: str, purge: bool, **flags: Any) -> None:
    """Remove CLASS from MODEL. Its images can then be learned again, under any name.

    This is not unlearning: shared statistics and adapted weights keep what its images added.
    """
    cl_prompts.remove(model, name, purge=purge, device="cpu", **options.convert_load_options(flags))
    click.echo(f"Removed {name!r}. Shared statistics and adapted weights keep what it added.")
    if not purge:
        previous = escape_unprintable(str(model / "previous"))
        click.echo(
            f"{previous} has the whole class, for `undo`. To purge it, delete that directory."
        )


@click.command()
@click.argument("model", type=options.EXISTING_DIRECTORY)
def undo(model: Path) -> None:
    """Restore the version of MODEL from before its last update, and discard the current one."""
    from cl_prompts.reporting.description import format_history_entry

    cl_prompts.undo(model)
    click.echo("Restored the previous version.")
    for entry in cl_prompts.describe(model)["history"][-1:]:
        click.echo(f"Its last update: {format_history_entry(entry)}")
