"""Workers, each of which executes a sweep's commands on one device, one at a time."""

import json
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe

import psutil

from cl_prompts.sweeps.processes import Command, stop_processes

_SERVER_PROGRAM = "from cl_prompts.sweeps.fork_server import serve; serve()"


class Worker:
    """Starts an interpreter for each command. `os.environ` overrides `default_environment`."""

    def __init__(self, device: str, default_environment: Mapping[str, str]) -> None:
        self.device, self._default_environment = device, default_environment
        self.run_process: psutil.Process | None = None

    def submit(self, command: Command) -> None:
        """Start `command`. The previous one must have ended."""
        self.run_process = command.start_process(**self._default_environment)

    def poll(self) -> bool:
        """Return whether the submitted command has ended, without blocking."""
        return self.run_process is None or self.run_process.poll() is not None

    def close(self) -> None:
        """Release the worker's resources. `run_process` must have ended."""


class ForkingWorker(Worker):
    """Executes each command in a fork of a `fork_server`, which imports the libraries once.

    A command is sent only to a process whose ID is known, so `run_process` can always be stopped.
    If the server dies, the next command starts another.
    """

    _server: psutil.Process | None = None
    _unsent_command: Command | None = None

    def submit(self, command: Command) -> None:
        self._unsent_command = command
        if self._server is None:
            self._connection, server_connection = Pipe()
            with server_connection:
                descriptor = server_connection.fileno()
                argv = [sys.executable, "-c", _SERVER_PROGRAM, str(descriptor)]
                server = Command(argv, command.log)
                self._server = server.start_process([descriptor], **self._default_environment)

    def poll(self) -> bool:
        try:
            if self._connection.poll():  # a new process reports once the previous one has ended
                self.run_process = psutil.Process(int(self._connection.recv_bytes()))
                return self._unsent_command is None
            if self.run_process and (command := self._unsent_command):
                request = [command.argv, str(command.log.absolute())]
                self._connection.send_bytes(json.dumps(request).encode())
                self._unsent_command = None
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            self.close()
            return True
        return False

    def close(self) -> None:
        if self._server is not None:
            self._connection.close()
            stop_processes([self._server])
        self._server = self.run_process = None


def create_worker(device: str, default_environment: Mapping[str, str]) -> Worker:
    """Return a worker for `device`. Windows has no fork, and on macOS it is unsafe."""
    worker_class = ForkingWorker if sys.platform == "linux" else Worker
    return worker_class(device, default_environment)


def stop_workers(workers: Sequence[Worker]) -> None:
    """Stop the runs of `workers`, and then the workers."""
    stop_processes([worker.run_process for worker in workers if worker.run_process])
    for worker in workers:
        worker.close()
