"""A run's command line, and its execution in a process of its own."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_TERMINATION_TIMEOUT_S = 10


@dataclass
class Command:
    """A run's command line, and the log file for its output. submitit pickles and calls it."""

    argv: list[str]
    log: Path

    def start_process(
        self, pass_fds: Sequence[int] = (), /, **default_environment: str
    ) -> psutil.Popen:
        """Start and return the process. `os.environ` overrides `default_environment`."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        environment = default_environment | os.environ
        with self.log.open("ab") as log:
            return psutil.Popen(
                self.argv, stdout=log, stderr=log, env=environment, pass_fds=pass_fds
            )

    def __call__(self) -> None:
        """Run to completion. A non-zero exit status raises, which makes the job fail."""
        process = self.start_process()
        try:
            if exit_status := process.wait():
                raise subprocess.CalledProcessError(exit_status, self.argv)
        finally:
            stop_processes([process])

    def checkpoint(self) -> Any:
        """Make submitit requeue the job after a timeout or pre-emption. The run then resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def stop_processes(processes: Sequence[psutil.Process]) -> None:
    """Terminate `processes` and wait for them. Kill any that outlasts the timeout."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(processes, _TERMINATION_TIMEOUT_S)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _TERMINATION_TIMEOUT_S)
