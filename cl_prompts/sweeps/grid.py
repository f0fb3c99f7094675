"""Expansion of a sweep file into trials. Imports no torch."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from cl_prompts import recipes
from cl_prompts.reporting.comparison.options import ReportOptions
from cl_prompts.settings import MAX_RUN_COUNT, Settings
from cl_prompts.settings.types import Seed, is_python_file
from cl_prompts.storage.run_directory import RunDirectory
from cl_prompts.utils.errors import UserError

_MAX_NAME_LENGTH = 80


class Grid(BaseModel):
    """One grid of a sweep file. Each element of the product of its lists is a run."""

    model_config = ConfigDict(extra="forbid")

    description: str = ""
    strategies: Annotated[list[str], Field(min_length=1)]
    scenarios: Annotated[list[str], Field(min_length=1)] = [recipes.DEFAULT_SCENARIO]
    seeds: Annotated[list[Seed], Field(min_length=1)] = [0]
    folders: Annotated[list[str], Field(min_length=1)] = [""]  # paths below --data
    set: dict[str, Any] = {}
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}

    def count_runs(self) -> int:
        """Return the number of combinations, without enumerating them."""
        axes: list[list[Any]] = [self.strategies, self.scenarios, self.seeds, self.folders]
        return math.prod(map(len, [*axes, *self.vary.values()]))


@dataclass(frozen=True)
class Trial:
    """One run of a sweep, with its resolved `settings` and output `directory`."""

    strategy: str
    scenario: str
    seed: int
    overrides: Mapping[str, Any]
    settings: Settings
    data: Path | None
    directory: RunDirectory

    @property
    def log(self) -> Path:
        return self.directory.path.with_name(f"{self.directory.path.name}.log")

    def build_command(self, *options: str) -> list[str]:
        """Return the `run` command with `options`. Paths are absolute, for cluster nodes."""
        argv = [sys.executable, "-m", "cl_prompts", "run", self.strategy]
        argv += ["--scenario", self.scenario, "--seed", str(self.seed)]
        argv += ["--data", str(self.data.absolute())] if self.data else []
        argv += [f"--set={key}={_format_toml(value)}" for key, value in self.overrides.items()]
        return [*argv, "--out", str(self.directory.path.absolute()), *options]


def list_trials(
    name: str, out: Path, data: Path | None, overrides: Mapping[str, Any], seeds: Sequence[int]
) -> list[Trial]:
    """Return the validated, deduplicated trials of the sweep `name`, with outputs below `out`."""
    path = recipes.locate_recipe("sweep", name)
    shared, trials = recipes.parse_toml(path), dict[Path, Trial]()
    if not shared:
        raise UserError(f'{path} is empty. Start it with a line such as strategies = ["coda"].')
    shared.pop("report", None)
    parts = shared.pop("grids", [{}])
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise UserError(f"In {path}, each grid starts with the line [[grids]].")
    _validate_run_count(len(seeds), path)
    seed_override = {"seeds": list(seeds)} if seeds else {}
    grids = [recipes.validate_settings(Grid, shared | part | seed_override) for part in parts]
    _validate_run_count(sum(grid.count_runs() for grid in grids), path)
    for grid in grids:
        common = recipes.validate_settings(Grid, {"strategies": grid.strategies} | shared).set
        if grid.folders != [""] and data is None:
            raise UserError(f"{name} needs --data, the directory that has {grid.folders[0]}.")
        if conflicts := overrides.keys() & grid.vary.keys():
            raise UserError(f"{name} varies {min(conflicts)}, so --set cannot override it.")
        for trial in _expand_grid(grid, path.parent, out, data, common, overrides):
            if trials.setdefault(trial.directory.path, trial) != trial:
                raise UserError(f"Two runs would use {trial.directory.path}. Rename a recipe.")
    return list(trials.values())


def read_report_options(name: str) -> ReportOptions:
    """Return the validated `[report]` table of the sweep `name`."""
    path = recipes.locate_recipe("sweep", name)
    if not isinstance(table := recipes.parse_toml(path).get("report", {}), dict):
        raise UserError(f"In {path}, report must be a table that starts with the line [report].")
    if misplaced := table.keys() & Grid.model_fields.keys():
        raise UserError(f"In {path}, move {min(misplaced)} above the line [report].")
    return recipes.validate_settings(ReportOptions, table)


def _validate_run_count(run_count: int, path: Path) -> None:
    if run_count > MAX_RUN_COUNT:
        raise UserError(
            f"{path} has {run_count} runs, above the limit of {MAX_RUN_COUNT}. "
            "Shorten strategies, scenarios, seeds, folders or vary, or split the sweep."
        )


def _expand_grid(
    grid: Grid,
    base: Path,
    out: Path,
    data: Path | None,
    common: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Iterator[Trial]:
    """Directory names omit the settings that apply to all grids: `common` and `overrides`."""
    axes = grid.scenarios, grid.folders, grid.strategies, product(*grid.vary.values())
    for scenario, subdirectory, strategy, values in product(*axes):
        raw = {**common, **grid.set, **dict(zip(grid.vary, values, strict=True))}
        assigned = {key: None if raw[key] == "none" else raw[key] for key in sorted(raw)}
        labels = [f"{k}={v}" for k, v in assigned.items() if k not in common or raw[k] != common[k]]
        scenario_name = recipes.get_recipe_name(scenario)
        parent = out / _format_name(scenario_name, *filter(None, [subdirectory]))
        parent /= _format_name(recipes.get_recipe_name(strategy), *labels)
        names = _resolve_name("strategy", strategy, base), _resolve_name("scenario", scenario, base)
        assigned |= overrides
        settings = recipes.resolve_settings(*names, assigned)
        for seed in grid.seeds:
            directory = RunDirectory(parent).get_seed_directory(seed)
            yield Trial(*names, seed, assigned, settings, data and data / subdirectory, directory)


def _resolve_name(kind: recipes.Kind, name: str, base: Path) -> str:
    is_file = name.lower().endswith(".toml") or is_python_file(name)
    return str(recipes.locate_recipe(kind, name, base).resolve()) if is_file else name


def _format_name(*parts: str) -> str:
    name = ",".join(parts)
    sanitized = re.sub(r"[^\w.,=+-]+", "_", name)[:_MAX_NAME_LENGTH]
    if sanitized == name:
        return name
    return f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _format_toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_format_toml(k)} = {_format_toml(v)}" for k, v in value.items())
        return "{" + ", ".join(pairs) + "}"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
