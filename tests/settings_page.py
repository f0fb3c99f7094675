"""Generates docs/settings.md from the declarations. Run `python -m tests.settings_page`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from cl_prompts.registry import METHOD_MODULES, find_method
from cl_prompts.settings import Settings, groups
from cl_prompts.settings.head import HeadSettings
from cl_prompts.settings.scenario import ScenarioSettings
from cl_prompts.settings.speed import SpeedSettings
from cl_prompts.settings.training import TrainingSettings

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """# Settings

Give a setting in a [recipe](commands.md#recipes), with `--set KEY=VALUE`, or as a keyword in
Python. A recipe's value replaces the default here, and `clprompts show STRATEGY --scenario NAME`
prints the result. [Scaling](scaling.md#limits) lists the upper limits.

This page is generated from the declarations by `python -m tests.settings_page`.
"""
GROUP_TITLES = {
    groups.MethodSettings: "Method and backbone",
    ScenarioSettings: "Tasks",
    groups.PreprocessSettings: "Preprocessing",
    groups.AugmentSettings: "Augmentation",
    HeadSettings: "Head",
    TrainingSettings: "Training",
    SpeedSettings: "Approximations",
    groups.ViewSettings: "Test time",
    groups.RuntimeSettings: "Runtime",
}


def list_choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in list_choices(argument)]


def format_table(title, fields):
    rows = [f"\n{title}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        default = "unset" if field.default is None else "from the recipe"
        if not field.is_required() and field.default is not None:
            default = f"`{json.dumps(field.default)}`".replace('"', "")
        choices = [f"`{choice}`" for choice in list_choices(field.annotation)]
        suffix = f". Values: {', '.join(choices)}" if len(choices) > 1 else ""
        rows.append(f"| `{name}` | {default} | {field.description}{suffix} |")
    return "\n".join(rows) + "\n"


def format_page():
    tables = {f"## {title}": dict(group.model_fields) for group, title in GROUP_TITLES.items()}
    tables["## Test time"] = {"test_time": Settings.model_fields["test_time"]} | tables[
        "## Test time"
    ]
    for name in sorted(METHOD_MODULES):
        fields = {
            key: field
            for key, field in find_method(name).settings.model_fields.items()
            if key not in Settings.model_fields
            or field.description not in (None, Settings.model_fields[key].description)
        }
        if fields:
            tables[f"## The method `{name}`"] = fields
    return INTRODUCTION + "".join(map(format_table, tables, tables.values()))


if __name__ == "__main__":
    PAGE.write_text(format_page(), encoding="utf-8")
