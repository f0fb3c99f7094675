"""Options that several commands share."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import parse_nested

DIRECTORY = click.Path(path_type=Path, file_okay=False)
EXISTING_DIRECTORY = click.Path(path_type=Path, exists=True, file_okay=False)
EXISTING_PATH = click.Path(path_type=Path, exists=True)
EXISTING_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)


class _SettingOption(click.Option):
    """An option whose help is its setting's description, which is imported only for `--help`."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from cl_prompts.settings import Settings

        self.help = f"{Settings.model_fields[str(self.name)].description}.".replace("`", "")
        return super().get_help_record(ctx)


def declare_setting(option: str, **attributes: Any) -> Callable[[Any], Any]:
    """Return the decorator of the `option`, such as "--test-shots", for the setting of its name."""
    return click.option(option, cls=_SettingOption, **attributes)


device = declare_setting("--device")
precision = declare_setting("--precision", metavar="auto|fp32|bf16|fp16")
head = declare_setting("--head", metavar="NAME|FILE.py")
backbone = declare_setting("--backbone", metavar="NAME")
assignments = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="Any setting that `show STRATEGY --scenario NAME` lists.",
)
data = click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="The data root; the image directory or table for folder*; the directory for vtab "
    "and fgvc; or the expression file.",
)
no_download = click.option(
    "--no-download", is_flag=True, help="Use only data and weights that are on disk."
)
label = click.option("--label", metavar="NAME", help="Assign this class to all images.")
batch_size = click.option(
    "--batch-size", type=click.IntRange(min=1), help="Images per forward pass."
)
pixel_max = click.option("--pixel-max", type=float, help="The white value of high-bit-depth files.")
_LOAD_OPTIONS = [
    click.option("--backbone", metavar="NAME", help="The backbone's new location, if it moved."),
    click.option("--method", metavar="FILE.py", help="The file that defines a custom method."),
    click.option("--head", metavar="FILE.py", help="The file of a model with a custom head."),
    no_download,
]


def declare_load_options(command: Any) -> Any:
    """Add to `command` the options that every command needs to load a model."""
    for option in reversed(_LOAD_OPTIONS):
        command = option(command)
    return command


def convert_load_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `cl_prompts.load` for `flags`, which may also have a device."""
    arguments = {key: value for key, value in flags.items() if value is not None}
    arguments["download"] = not arguments.pop("no_download")
    return arguments


def merge_settings(assignments: Iterable[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the `--set` `assignments` with the non-None `options`. A conflict is an error."""
    settings = dict(map(parse_assignment, assignments))
    for key, value in options.items():
        if value is not None and settings.setdefault(key, value) != value:
            raise UserError(f"{key} is {value} as an option but {settings[key]} in --set.")
    return settings


def merge_arguments(assignments: Iterable[str], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the `--set` `assignments` with `arguments`, whose keys they must not use."""
    settings = merge_settings(assignments, {})
    if conflicts := settings.keys() & arguments.keys():
        raise UserError(f"{min(conflicts)} is not a setting. Pass it as an option.")
    return settings | dict(arguments)


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Parse `assignment` as KEY=VALUE in TOML. Strings need no quotes, and `none` is None."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, such as lr=0.01, not {assignment!r}.")
    key = key.strip().replace("-", "_")
    try:
        (value,) = parse_nested(tomllib.loads, f"value = {text}", f"--set {key}").values()
    except ValueError:  # not TOML, or more than one assignment
        value = {"none": None, "true": True, "false": False}.get(text.lower(), text)
    return key, value
