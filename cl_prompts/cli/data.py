"""`clprompts data`."""

from pathlib import Path

import click

from cl_prompts.cli import options
from cl_prompts.utils.errors import build_unknown_name_error


@click.command()
@click.argument("name", required=False)
@options.data
@click.option("--no-download", is_flag=True, help="Only verify the files on disk.")
def data(name: str | None, data: Path | None, no_download: bool) -> None:
    """Download and verify a data set, and count its images.

    NAME is a data set or a scenario. Without it, lists the data sets and the data root.
    """
    from cl_prompts import recipes
    from cl_prompts.data.collection import Collection, read_data
    from cl_prompts.data.downloads import get_data_root
    from cl_prompts.registry import list_datasets
    from cl_prompts.utils.console import escape_unprintable

    datasets = list_datasets()
    if name is None:
        click.echo(f"Data sets: {', '.join(datasets)}\nData root: {get_data_root(data)}")
        return
    if name not in datasets:
        scenarios = recipes.list_builtin_recipes("scenario")
        if name not in scenarios and Path(name).suffix != ".toml":
            raise build_unknown_name_error("data set or scenario", name, {*datasets, *scenarios})
        name = str(recipes.read_recipe("scenario", name).get("dataset", ""))
    if isinstance(content := read_data(name, data, not no_download), Collection):
        content.validate_hashed_images()
    lines = content.format_summary()
    click.echo(f"{name}: " + "\n".join(map(escape_unprintable, lines)))
