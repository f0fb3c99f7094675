"""The `run` and `run_seeds` entry points, which manage output directories and run jobs."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, Literal

from cl_prompts import __version__, recipes
from cl_prompts.data.collection import read_data
from cl_prompts.data.naming import get_data_name
from cl_prompts.registry import get_job_class
from cl_prompts.reporting.scores import aggregate_seeds
from cl_prompts.runner.identity import RunIdentity
from cl_prompts.runner.job import Job, JobRequest
from cl_prompts.runner.transfer import Transfer
from cl_prompts.settings import MAX_RUN_COUNT, MAX_SEED, RUNTIME_SETTINGS
from cl_prompts.storage import migrations
from cl_prompts.storage.run_directory import (
    CHECKPOINT,
    CONFIG,
    CONTENT,
    MODEL,
    RESULTS,
    SUMMARY,
    RunDirectory,
)
from cl_prompts.utils import devices
from cl_prompts.utils.console import print_status
from cl_prompts.utils.distributed import init_distributed
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import FORMAT_VERSION, StrPath

log = logging.getLogger(__name__)

WandbMode = bool | Literal["model"]


def run(
    strategy: StrPath,
    scenario: StrPath = recipes.DEFAULT_SCENARIO,
    *,
    seed: int = 0,
    data: StrPath | None = None,
    out: StrPath | None = None,
    init: StrPath | None = None,
    wandb: WandbMode = False,
    download: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Run or resume one `seed`, as `clprompts run` does.

    Args:
        strategy, scenario: Names from `clprompts list`, or TOML files. A strategy may also be a
            Python file.
        out: The output directory. The default is under `runs/`.
        init: The directory of a CLIP model whose prompts initialize the run's.
        wandb: Whether to log to W&B. "model" also uploads the model.
        settings: Overrides as for `--set`, such as `epochs=5` or `head="lda"`.

    Returns:
        The contents of `results.json`, with the output directory under "out".
    """
    _validate_seeds([seed])
    experiment = _Experiment(strategy, scenario, settings, data, init, wandb, download)
    directory = experiment.resolve_directory(out, seed)
    if directory.parse_seed() == seed:  # the layout of `run_seeds` and sweeps
        experiment.distributed.run_on_rank_zero(lambda: experiment.validate_siblings(directory))
    return experiment.run_seed(directory, seed) | {"out": str(directory.path)}


def run_seeds(
    strategy: StrPath,
    scenario: StrPath = recipes.DEFAULT_SCENARIO,
    *,
    seeds: Sequence[int],
    data: StrPath | None = None,
    out: StrPath | None = None,
    init: StrPath | None = None,
    wandb: WandbMode = False,
    download: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Do `run` for each of `seeds`. Return `summary.json`, of all finished seeds in `out`."""
    _validate_seeds(seeds)
    experiment = _Experiment(strategy, scenario, settings, data, init, wandb, download)
    parent = experiment.resolve_directory(out, seed=None)
    run_on_rank_zero = experiment.distributed.run_on_rank_zero
    run_on_rank_zero(lambda: experiment.identity.validate_seeds(parent, seeds))
    print_status(f"Running {len(seeds)} seeds sequentially. Time estimates are per seed.")
    planned_directories = [parent.get_seed_directory(seed).path for seed in seeds]
    for seed in seeds:
        experiment.run_seed(parent.get_seed_directory(seed), seed, planned_directories)
    return run_on_rank_zero(lambda: experiment.write_summary(parent)) | {"out": str(parent.path)}


class _Experiment:
    """The state common to a command's seeds. Construction validates, and downloads nothing."""

    def __init__(
        self,
        strategy: StrPath,
        scenario: StrPath,
        overrides: Mapping[str, Any],
        data: StrPath | None,
        init: StrPath | None,
        wandb: WandbMode,
        download: bool,
    ) -> None:
        self.transfer = transfer = None if init is None else Transfer(Path(init).expanduser())
        resolve_settings = transfer.resolve_settings if transfer else recipes.resolve_settings
        self.settings = settings = resolve_settings(str(strategy), str(scenario), overrides)
        self.recipe_names = {
            "strategy": recipes.get_recipe_name(strategy),
            "scenario": recipes.get_recipe_name(scenario),
        }
        self.name = "-".join(self.recipe_names.values())
        self.data_name = get_data_name(settings.dataset, data)
        self.overrides = settings.model_dump(include=set(overrides) - RUNTIME_SETTINGS)
        self.wandb, self.download = wandb, download
        self.job_class = get_job_class(settings.dataset)
        self.job_class.validate_settings(settings)
        if settings.fast and not settings.FAST:
            log.warning("%s has no validated approximation, so --fast changes nothing.", strategy)
        self.distributed, device = init_distributed(settings.device)
        if self.distributed.world_size > 1 and not self.job_class.supports_distributed:
            raise UserError(f"{settings.dataset} supports only one process. Run without torchrun.")
        self.device = devices.choose_device(device)
        load_data = partial(read_data, settings.dataset, data, download)
        precision = devices.choose_precision(settings.precision, self.device)
        self.identity = RunIdentity(settings, load_data, download, precision)

    def resolve_directory(self, path: StrPath | None, seed: int | None) -> RunDirectory:
        """Return the directory `path`, or if it is None, the default directory for `seed`."""
        if path is not None:
            return RunDirectory(Path(path).expanduser())
        find_directory = partial(self.identity.find_default_directory, self.name, seed)
        return self.distributed.run_on_rank_zero(find_directory)

    def validate_siblings(self, directory: RunDirectory) -> None:
        """Raise `UserError` if a new run in `directory` cannot be averaged with its siblings."""
        if directory.read_config() is None:
            self.identity.validate_new_seed(RunDirectory(directory.path.parent))

    def run_seed(
        self, directory: RunDirectory, seed: int, planned_directories: Sequence[Path] = ()
    ) -> dict[str, Any]:
        """Run or resume `seed` in `directory`, and return the contents of `results.json`.

        Only rank 0 accesses `directory`. `planned_directories` are created once the run starts,
        so that `report` can list the seeds that an interrupted command never started.
        """
        start_time, identity, distributed = perf_counter(), self.identity, self.distributed
        run_on_rank_zero = distributed.run_on_rank_zero
        run_on_rank_zero(lambda: identity.validate_directory(directory, seed))
        inputs = self.settings.model_dump(exclude=RUNTIME_SETTINGS), seed, identity.data_sha256
        distributed.validate_equal(inputs, "settings, seeds or images")
        if results := run_on_rank_zero(directory.read_results):
            run_on_rank_zero(directory.remove_leftovers)
            print_status(f"{directory.path} is already finished.")
            return results
        config = run_on_rank_zero(lambda: self._prepare_config(directory, seed))
        if CONTENT in config:
            distributed.validate_equal(identity.get_data_usage(seed).content_sha256, "images")
        job = self._build_job(config, start_time)
        config.setdefault("weights_sha256", job.weights_sha256)
        ranks = f" (rank 0 of {distributed.world_size})" if distributed.world_size > 1 else ""
        print_status(
            f"Seed {seed}: {job.description} on {self.device}{ranks} in "
            f"{config['settings']['precision']}. Writing to {directory.path}"
        )
        with ExitStack() as stack:
            run_on_rank_zero(lambda: stack.enter_context(directory.lock()))
            run_on_rank_zero(lambda: self._write_config(directory, config, planned_directories))
            checkpoint_path = stack.enter_context(self._broadcast_checkpoint(directory))
            loggers = []
            if self.wandb and distributed.is_rank_zero:
                from cl_prompts.reporting.wandb_logger import open_run_logger

                context = open_run_logger(directory.path, self.name, config, self.overrides)
                loggers.append(stack.enter_context(context))
            metrics = job.run_tasks(checkpoint_path, loggers)
            results = self._get_metadata() | {"seed": seed} | metrics | job.get_dataset_metadata()
            run_on_rank_zero(lambda: _write_outputs(directory, job, results))
            model_directory = directory.path / MODEL if self.wandb == "model" else None
            for logger in loggers:
                logger.log_results(results, model_directory)
        return results

    def write_summary(self, parent: RunDirectory) -> dict[str, Any]:
        """Aggregate the finished seeds in `parent` into `summary.json`, and return its contents."""
        finished = [r for run in parent.list_seed_directories() if (r := run.read_results())]
        finished.sort(key=lambda results: results["seed"])
        summary = self._get_metadata() | {"seeds": [results["seed"] for results in finished]}
        summary |= aggregate_seeds(finished)
        if counts := [results["duplicates"] for results in finished if "duplicates" in results]:
            summary["duplicates"] = {key: max(row[key] for row in counts) for key in counts[0]}
        if unfinished_seeds := parent.list_unfinished_seeds():
            summary["unfinished_seeds"] = unfinished_seeds
        parent.write(SUMMARY, summary)
        return summary

    def _get_metadata(self) -> dict[str, Any]:
        """Return the entries that precede the scores in `results.json` and `summary.json`."""
        settings = self.settings
        return {
            "format_version": FORMAT_VERSION,
            **self.recipe_names,
            "overrides": self.overrides,
            "cut_down": self.job_class.is_subsampled(settings),
            "evaluated_on": "validation" if settings.is_validating else "test",
            **({"approximations": settings.approximations} if settings.approximations else {}),
            **({"init": str(self.transfer.directory)} if self.transfer else {}),
        }

    def _prepare_config(self, directory: RunDirectory, seed: int) -> dict[str, Any]:
        """Return the stored or a new config. Content hashes cannot be added after a checkpoint."""
        config = directory.read_config() or {
            "format_version": FORMAT_VERSION,
            "clprompts_version": __version__,
            **self.recipe_names,
            "seed": seed,
            "run_id": secrets.token_hex(6),
            **({"data_name": self.data_name} if self.data_name else {}),
            "data_sha256": self.identity.data_sha256,
            "requested_precision": self.settings.precision,
            "settings": self.settings.model_dump() | {"precision": self.identity.precision},
        }
        if not (directory.path / CHECKPOINT).exists():
            usage = self.identity.get_data_usage(seed)
            is_unhashed = self.identity.is_resuming_unhashed_seeds(directory)
            if not (is_unhashed and usage.duplicates.excluded_count):
                config[CONTENT] = usage.content_sha256
        return config

    def _build_job(self, config: Mapping[str, Any], start_time: float) -> Job:
        settings = migrations.apply_legacy_values(self.settings, config["settings"])
        # A resumed run keeps the precision that "auto" first resolved to.
        resolved = {"device": str(self.device), "precision": config["settings"]["precision"]}
        request = JobRequest(
            settings=settings,
            resolved_settings=settings.model_copy(update=resolved),
            data=self.identity.data,
            strategy_name=self.recipe_names["strategy"],
            seed=config["seed"],
            download=self.download,
            transfer=self.transfer,
            start_time=start_time,
            distributed=self.distributed,
            keep_duplicates=CONTENT not in config,
        )
        return self.job_class(request)

    def _write_config(
        self, directory: RunDirectory, config: Mapping[str, Any], planned: Sequence[Path]
    ) -> None:
        """Validate again under the lock, as another process may have written a config since."""
        self.identity.validate_directory(directory, config["seed"])
        stored = directory.read_config()
        if stored is None or (CONTENT in config and CONTENT not in stored):
            directory.write(CONFIG, config)
        for path in planned:
            path.mkdir(exist_ok=True)

    @contextmanager
    def _broadcast_checkpoint(self, directory: RunDirectory) -> Iterator[Path]:
        """Yield the checkpoint's path. Other ranks get a copy, so nodes need no shared storage."""
        path = directory.path / CHECKPOINT
        content = self.distributed.world_size > 1 and self.distributed.run_on_rank_zero(
            lambda: path.exists() and path.read_bytes()
        )
        if self.distributed.is_rank_zero:
            yield path
            return
        with TemporaryDirectory() as temporary_directory:
            if isinstance(content, bytes):
                Path(temporary_directory, CHECKPOINT).write_bytes(content)
            yield Path(temporary_directory, CHECKPOINT)


def _write_outputs(directory: RunDirectory, job: Job, results: Mapping[str, Any]) -> None:
    if not (directory.path / MODEL).exists():
        job.save_model(directory.path / MODEL)
    directory.write(RESULTS, results)
    (directory.path / CHECKPOINT).unlink(missing_ok=True)


def _validate_seeds(seeds: Sequence[int]) -> None:
    if len(seeds) > MAX_RUN_COUNT:
        raise UserError(f"seeds has {len(seeds)} entries, above the limit of {MAX_RUN_COUNT}.")
    if not seeds or not all(isinstance(seed, int) and 0 <= seed <= MAX_SEED for seed in seeds):
        raise UserError(f"Seeds must be integers from 0 up to {MAX_SEED}, got {list(seeds)}.")
    if len(set(seeds)) < len(seeds):
        raise UserError(f"Seeds must be unique, but one is given twice in {list(seeds)}.")
