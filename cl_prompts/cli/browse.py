"""`clprompts list` and `clprompts show`."""

import json
from pathlib import Path
from typing import Any

import click

import cl_prompts
from cl_prompts.utils.errors import UserError, build_unknown_name_error

_KINDS: dict[str, Any] = {"Strategies": "strategy", "Scenarios": "scenario", "Sweeps": "sweep"}


@click.command("list")
def list_recipes() -> None:
    """List the strategies, scenarios, sweeps and heads."""
    from cl_prompts import recipes
    from cl_prompts.settings import HEADS

    sections = {
        title: {
            name: recipes.read_recipe(kind, name)["description"]
            for name in recipes.list_builtin_recipes(kind)
        }
        for title, kind in _KINDS.items()
    }
    sections["Strategies"] |= {
        name: f"From {code}" for name, code in recipes.list_installed_strategies().items()
    }
    formatter = click.HelpFormatter(max_width=120)
    for title, descriptions in (
        sections | {"Heads": {name: spec.description for name, spec in HEADS.items()}}
    ).items():
        with formatter.section(title):
            formatter.write_dl(list(descriptions.items()))
    click.echo(formatter.getvalue(), nl=False)


@click.command()
@click.argument("name")
@click.option("--scenario", metavar="NAME|FILE.toml", help="Show a strategy's settings on it.")
@click.option("--json", "as_json", is_flag=True, help="Print a model's description as JSON.")
def show(name: str, scenario: str | None, as_json: bool) -> None:
    """Show a recipe, a model, or the results in a run directory.

    NAME is a strategy, scenario, sweep or directory. A recipe prints as TOML that you can save,
    edit and run. With --scenario, every setting that the run would use is printed.
    """
    from cl_prompts import recipes
    from cl_prompts.settings.types import is_python_file

    files: dict[str, Path] = {}
    for kind in _KINDS.values():
        files |= recipes.list_builtin_recipes(kind)
    if scenario is None and (as_json or (name not in files and Path(name, "model.json").is_file())):
        click.echo(_format_model(Path(name), as_json))
    elif as_json:
        raise UserError("--json describes a model, and does not apply with --scenario.")
    elif scenario is not None:
        for key, value in recipes.resolve_settings(name, scenario, {}):
            toml = json.dumps(value, ensure_ascii=False)
            click.echo(f"# {key} is not set" if value is None else f"{key} = {toml}")
    elif name in files or Path(name).suffix == ".toml":
        path = files.get(name) or recipes.locate_recipe("strategy", name)
        click.echo(path.read_bytes(), nl=False)
    elif name in recipes.list_installed_strategies() or is_python_file(name):
        raise UserError(f"{name} is code, not a recipe file. Add --scenario to see its settings.")
    elif Path(name).is_dir():
        click.echo(_format_stored_results(Path(name)))
    else:
        raise build_unknown_name_error("recipe or run directory", name, files)


def _format_model(directory: Path, as_json: bool) -> str:
    from cl_prompts.reporting.description import format_description

    description = cl_prompts.describe(directory)
    return json.dumps(description) if as_json else format_description(description)


def _format_stored_results(directory: Path) -> str:
    from cl_prompts.reporting.console import format_results_table, format_summary_table
    from cl_prompts.storage.run_directory import RESULTS, SUMMARY
    from cl_prompts.utils.io import read_versioned_json

    for name, format_table in ((RESULTS, format_results_table), (SUMMARY, format_summary_table)):
        if (directory / name).is_file():
            try:
                return format_table(read_versioned_json(directory / name))
            except KeyError as error:
                raise UserError(f"{directory / name} has no {error}.") from None
            except (IndexError, TypeError, ValueError) as error:
                raise UserError(f"{directory / name} has an invalid value: {error}") from None
    raise UserError(f"{directory} holds no finished run. To resume a run, repeat its command.")
