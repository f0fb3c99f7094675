"""Execution of a sweep's pending runs, and the report on all of its runs."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from cl_prompts import recipes
from cl_prompts.storage.run_directory import RunDirectory
from cl_prompts.sweeps.grid import Trial, list_trials, read_report_options
from cl_prompts.sweeps.launchers import run_on_devices, run_on_slurm
from cl_prompts.utils.console import print_status
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import StrPath


def sweep(
    grid: StrPath,
    *,
    data: StrPath | None = None,
    out: StrPath | None = None,
    seeds: Sequence[int] = (),
    devices: Sequence[str] = (),
    slurm: Mapping[str, Any] | None = None,
    wandb: bool = False,
    download: bool = True,
    dry_run: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Run the pending trials of `grid`. The parameters are the options of `clprompts sweep`.

    Returns the "finished" and "failed" run directories, the pending commands of a dry run under
    "left", and the path of the "report" if any run is finished.
    """
    directory = Path(out or Path("runs", recipes.get_recipe_name(grid))).expanduser()
    root = None if data is None else Path(data).expanduser()
    report_options = read_report_options(str(grid))
    trials = list_trials(str(grid), directory, root, settings, seeds)
    _validate_directories(trials, download and not dry_run)
    pending = [trial for trial in trials if not trial.directory.read_results()]
    options = ["--wandb"] * wandb + ["--no-download"] * (not download)
    print_status(f"{len(trials) - len(pending)} of {len(trials)} runs are finished.")
    for trial in trials:
        if not dry_run and trial.directory.read_results():
            trial.directory.remove_leftovers()
    if pending and not dry_run:
        for trial in pending:  # so that `report` lists the seeds that never start
            trial.directory.path.mkdir(parents=True, exist_ok=True)
        if slurm is None:
            ended = run_on_devices(pending, options, devices or _list_devices())
        else:
            ended = run_on_slurm(pending, options, directory / "slurm", slurm)
        for number, trial in enumerate(ended, 1):
            print_status(
                f"{number}/{len(pending)} {trial.directory.path}: {_describe_outcome(trial)}"
            )
    paths = [trial.directory.path for trial in trials]
    finished = [trial.directory.path for trial in trials if trial.directory.read_results()]
    outcome: dict[str, Any] = {"finished": finished, "failed": [], "left": [], "report": None}
    if dry_run:
        return outcome | {"left": [trial.build_command(*options) for trial in pending]}
    if finished:
        from cl_prompts.reporting.comparison.page import report

        outcome["report"] = report(paths, directory / "report", **report_options.model_dump())
    return outcome | {"failed": [path for path in paths if path not in finished]}


def _validate_directories(trials: Sequence[Trial], download: bool) -> None:
    """Raise `UserError` if a trial's directory holds another run, or incompatible seeds."""
    trials_by_parent: dict[Path, list[Trial]] = {}
    for trial in trials:
        trial.directory.validate_single_run()
        trials_by_parent.setdefault(trial.directory.path.parent, []).append(trial)

    @cache
    def load_data(dataset: str, data: Path | None) -> Any:
        from cl_prompts.data.collection import read_data

        try:
            return read_data(dataset, data, download)
        except UserError as error:
            raise UserError(
                f"Cannot compare the stored runs with the data: {error} "
                "Correct --data, or use `clprompts report`, which needs no data."
            ) from error

    for path, siblings in trials_by_parent.items():
        if RunDirectory(path).list_seed_directories():
            from cl_prompts.runner.identity import RunIdentity  # imports torch

            settings = siblings[0].settings
            # Each run resolves "auto" on its own device, and then validates its siblings again.
            precision = None if settings.precision == "auto" else settings.precision
            load = partial(load_data, settings.dataset, siblings[0].data)
            identity = RunIdentity(settings, load, download, precision)
            identity.validate_seeds(RunDirectory(path), [trial.seed for trial in siblings])


def _list_devices() -> list[str]:
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["auto"]


def _describe_outcome(trial: Trial) -> str:
    if trial.directory.read_results():
        return "finished"
    lines = trial.log.read_text(errors="replace").splitlines() if trial.log.exists() else []
    return f"failed. Last line of {trial.log}: {lines[-1]}" if lines else "failed, with no output"
