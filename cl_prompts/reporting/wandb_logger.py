"""Weights & Biases logging. Avalanche's logger calls functions that wandb has removed."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from avalanche.logging import BaseLogger

from cl_prompts.backbones.hub import LOCAL
from cl_prompts.reporting.figures import plot_accuracy_matrix, plot_component_usage
from cl_prompts.reporting.scores import TITLES
from cl_prompts.settings.types import is_python_file

log = logging.getLogger(__name__)

_AXES = ("task", "epoch")
_PLOTS = {"accuracy_matrix": plot_accuracy_matrix, "component_use": plot_component_usage}
_MAX_JOB_TYPE_LENGTH, _MAX_GROUP_LENGTH = 64, 128  # W&B's limits
_HASH_LENGTH = 6
# W&B would otherwise upload the command line, the working directory and messages that name files.
_PRIVATE_SETTINGS = {"x_disable_meta": True, "disable_git": True, "console": "off"}


class WandbLogger(BaseLogger):
    """Starts `self.run` with `wandb.init(**options)` and logs each metric against its step axis.

    It never reuses, replaces or finishes the caller's `wandb.run`. After a W&B error it warns once,
    stops logging and sets `run` to None.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.run: Any = None
        with self._suppress_errors("Run `wandb login`, or set WANDB_MODE=offline."):
            self.run = self._started = _start_run(options)
            for axis in _AXES:
                self.run.define_metric(f"{axis}/*", step_metric=axis)

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        if self.run and isinstance(value, int | float):
            prefix = name.partition("/")[0]
            with self._suppress_errors():
                self.run.log({name: value, prefix if prefix in _AXES else "iteration": x_plot})

    def log_results(self, results: Mapping[str, Any], model: Path | None = None) -> None:
        """Log the scores and matrices of `results`, and upload the `model` directory if given."""
        if not self.run:
            return
        with self._suppress_errors():
            summary_keys = {*TITLES, "split_accuracy", "timing", "parameters", "cut_down"}
            self.run.summary.update({key: results[key] for key in results.keys() & summary_keys})
            for key, plot in _PLOTS.items():
                if matrix := results.get(key):
                    rows = enumerate(matrix, 1)
                    cells = [[t, i, x] for t, row in rows for i, x in enumerate(row, 1)]
                    table = wandb.Table(columns=["row", "column", "percent"], data=cells)
                    self.run.log({key: wandb.Image(plot(matrix)), f"{key}_table": table})
            if model is not None and model.exists():
                self.run.log_artifact(str(model), name=f"model-{self.run.id}", type="model")

    def finish(self, failed: bool = False) -> None:
        """Finish the run, with exit code 1 if `failed`."""
        with self._suppress_errors():
            if hasattr(self, "_started"):
                self._started.finish(exit_code=int(failed))

    @contextmanager
    def _suppress_errors(self, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # no logging error may abort training
            self.run = None
            reason = str(error).partition("\n")[0]
            log.warning("Continuing without W&B: %s %s", reason, remedy)


def _start_run(options: Mapping[str, Any]) -> Any:
    """Start a W&B run beside any active one.

    A sweep agent, or WANDB_RUN_ID, assigns one run ID to the process, and in a sweep wandb ignores
    the `id` option. If the caller's run has that ID, hide the assignment during `wandb.init`.
    """
    settings = wandb.setup().settings
    assignment = settings.sweep_id, settings.run_id
    if wandb.run is not None and wandb.run.id == settings.run_id:
        settings.sweep_id = settings.run_id = None
    try:
        return wandb.init(**{"reinit": "create_new", **options})
    finally:
        settings.sweep_id, settings.run_id = assignment


@contextmanager
def open_run_logger(
    directory: Path, group: str, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Iterator[WandbLogger]:
    """Yield one seed's logger, which resumes `config["run_id"]` and records any failure."""
    if data_name := config.get("data_name"):  # two data sets can have the same name
        group = _append_hash(f"{group}-{data_name}", config["data_sha256"], _MAX_GROUP_LENGTH)
    names = {key: config[key] for key in ("strategy", "scenario", "data_name") if key in config}
    logger = WandbLogger(
        project=os.environ.get("WANDB_PROJECT", "clprompts"),
        id=config["run_id"],
        resume="allow",
        group=group,
        job_type=_format_job_type(overrides),
        name=f"{group}-seed-{config['seed']}",
        config=names | {"seed": config["seed"]} | _remove_directories(config["settings"]),
        dir=directory,
        settings=_PRIVATE_SETTINGS,
    )
    failed = True
    try:
        yield logger
        failed = False
    finally:
        logger.finish(failed)


def _format_job_type(overrides: Mapping[str, Any]) -> str:
    """Return `overrides` as text. If that omits anything, it ends with a hash of all of them."""
    public_overrides = _remove_directories(overrides)
    assignments = [f"{key}={value}" for key, value in public_overrides.items()]
    if len(text := ",".join(assignments)) <= _MAX_JOB_TYPE_LENGTH and public_overrides == overrides:
        return text or "recipe"
    shortest_first = ",".join(sorted(assignments, key=len))
    return _append_hash(shortest_first, repr(sorted(overrides.items())), _MAX_JOB_TYPE_LENGTH)


def _append_hash(text: str, identity: str, max_length: int) -> str:
    """Return `text` and a hash of `identity`, truncating `text` to fit in `max_length`."""
    digest = hashlib.sha256(identity.encode()).hexdigest()[:_HASH_LENGTH]
    return f"{text[: max_length - _HASH_LENGTH - 1]}-{digest}"


def _remove_directories(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each local path reduced to its last component."""

    def shorten_path(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.startswith(LOCAL):
            return LOCAL + Path(value.removeprefix(LOCAL)).name
        is_path = is_python_file(value) or value.startswith("~") or Path(value).is_absolute()
        is_backbone_directory = value == settings.get("backbone") and Path(value).is_dir()
        return Path(value).name if is_path or is_backbone_directory else value

    return {key: shorten_path(value) for key, value in settings.items()}
