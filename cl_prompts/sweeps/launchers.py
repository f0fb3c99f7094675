"""Local and Slurm launchers. Each yields a trial when it ends, whether or not it succeeded."""

import os
import re
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_prompts.sweeps.grid import Trial
from cl_prompts.sweeps.processes import Command
from cl_prompts.sweeps.signals import defer_stop_signals
from cl_prompts.sweeps.workers import Worker, create_worker, stop_workers
from cl_prompts.utils.console import print_status
from cl_prompts.utils.errors import UserError

_SLURM_POLL_INTERVAL_S = 15
_LOCAL_POLL_INTERVAL_S = 0.02
_SLURM_DEFAULTS = {"timeout_min": 720, "gpus_per_node": 1, "cpus_per_task": 8, "name": "clprompts"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def run_on_devices(
    trials: Sequence[Trial], options: Sequence[str], devices: Sequence[str]
) -> Iterator[Trial]:
    """Run `trials` in order, each in a process of its own, one per entry of `devices` at a time.

    Passes `options` to each run and yields each trial on exit. A stop signal terminates them.
    """
    thread_count = max(1, (os.cpu_count() or 1) // len(devices))
    environment = {"OMP_NUM_THREADS": str(thread_count)} if len(devices) > 1 else {}
    workers = [create_worker(device, environment) for device in devices]
    pending_trials, running = deque(trials), dict[Worker, Trial]()
    with defer_stop_signals() as received_signals:
        try:
            while (pending_trials or running) and not received_signals:
                for worker in workers:
                    if pending_trials and worker not in running:
                        running[worker] = trial = pending_trials.popleft()
                        device = [] if "device" in trial.overrides else ["--device", worker.device]
                        worker.submit(Command(trial.build_command(*options, *device), trial.log))
                yield from map(running.pop, [worker for worker in running if worker.poll()])
                time.sleep(_LOCAL_POLL_INTERVAL_S)
        finally:
            stop_workers(workers)


def run_on_slurm(
    trials: Sequence[Trial],
    options: Sequence[str],
    directory: Path,
    parameters: Mapping[str, Any],
) -> Iterator[Trial]:
    """Submit `trials` as one job array, which a stop signal cancels, and yield each as it ends.

    `options` are passed to each run. `parameters` are submitit's, plus `cluster`. submitit writes
    its scripts and logs to `directory`.
    """
    try:
        import submitit
    except ImportError:
        raise UserError('--slurm needs an extra: pip install ".[slurm]"') from None
    _validate_job_directory(directory.absolute())
    for name, value in parameters.items():
        _validate_slurm_parameter(name, value)
    resolved = _SLURM_DEFAULTS | dict(parameters)
    cluster = resolved.pop("cluster", "slurm")
    with defer_stop_signals() as received_signals:
        try:
            executor = submitit.AutoExecutor(directory.absolute(), cluster=str(cluster))
            executor.update_parameters(**{k: v for k, v in resolved.items() if v is not None})
            commands = [Command(t.build_command(*options), t.log.absolute()) for t in trials]
            jobs = dict(zip(executor.submit_array(commands), trials, strict=True))
        except (NameError, RuntimeError, TypeError, ValueError, AssertionError) as error:
            reason = " ".join(str(error).split())[:400]
            raise UserError(f"Nothing was submitted: {reason}") from error
        try:
            print_status(
                f"Submitted {len(jobs)} jobs, from {next(iter(jobs)).job_id}. Ctrl-C cancels them."
            )
            next_query_time = time.monotonic() + _SLURM_POLL_INTERVAL_S
            while jobs and not received_signals:
                if cluster != "slurm":
                    yield from map(jobs.pop, [job for job in jobs if job.done()])
                elif time.monotonic() >= next_query_time:
                    yield from map(jobs.pop, _list_ended_jobs(jobs))
                    next_query_time = time.monotonic() + _SLURM_POLL_INTERVAL_S
                time.sleep(_LOCAL_POLL_INTERVAL_S)
        finally:
            for job in jobs:
                job.cancel(check=False)


def _validate_job_directory(directory: Path) -> None:
    """A newline ends an #SBATCH directive, and % and backslash are syntax in its log paths."""
    if match := _CONTROL_CHARACTER.search(str(directory)) or re.search(r"[%\\]", str(directory)):
        raise UserError(
            f"Slurm cannot write logs to {str(directory)!r}, which contains {match[0]!r}. "
            "Choose another --out."
        )


def _validate_slurm_parameter(name: str, value: Any) -> None:
    """Reject text that would continue outside its #SBATCH directive, as a shell command."""
    if name.removeprefix("slurm_") in ("setup", "teardown"):  # these are shell commands
        return
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            _validate_slurm_parameter(name, item)
    elif match := _CONTROL_CHARACTER.search(str(value)):
        raise UserError(f"The Slurm parameter {name} contains {match[0]!r}. Remove it.")


def _list_ended_jobs(jobs: Iterable[Any]) -> list[Any]:
    """Query squeue. submitit uses sacct, and without it waits indefinitely for a killed job."""
    argv = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    queue = subprocess.run(argv, capture_output=True, text=True)
    queued = set(queue.stdout.split())
    return [] if queue.returncode else [job for job in jobs if job.job_id not in queued]
