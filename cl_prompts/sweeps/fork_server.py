"""A process that imports the libraries once, and forks a child for each run of a sweep.

The server runs no user code and uses no device, so each child starts in the state of a new
`python -m cl_prompts` after its imports. A child sends its process ID over the connection, and
receives a command line and the path of a log.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

# Every run imports these, or nearly all the libraries that they import.
_PRELOADED_MODULES = [
    *(f"cl_prompts.{name}" for name in ("cli", "runner.experiment", "runner.classification")),
    "torch._dynamo",  # for `torch.optim`
]
# Without it, a library that calls `torch.cuda.is_available()` on import disables CUDA in a fork.
_FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def serve() -> None:
    """Fork children in turn, until the connection whose descriptor is `sys.argv[1]` closes."""
    # This must precede the imports, so that it runs after the exit handlers that they register.
    atexit.register(_skip_finalization)
    from multiprocessing.connection import Connection

    from cl_prompts.utils.deferred_imports import install_import_hook

    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    os.environ.setdefault(_FORK_SAFE_CUDA_CHECK, "1")
    install_import_hook()
    gc.disable()
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # a child's collections would otherwise copy the pages of every object
    gc.enable()
    with suppress(KeyboardInterrupt):  # Ctrl-C also reaches the sweep, which reports it
        while not connection.poll():  # between children, only the end of the stream is readable
            if not (child_id := os.fork()):
                _execute_request(connection)
                return
            os.waitpid(child_id, 0)


def _skip_finalization() -> None:
    """Exit without destroying the modules, which is slow. A run's outcome is in its files."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _execute_request(connection: "Connection") -> None:
    import numpy as np
    import torch

    try:
        connection.send_bytes(str(os.getpid()).encode())
        argv, log_path = json.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):  # the sweep has ended
        return
    with Path(log_path).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    # A new interpreter seeds these from the operating system. Python reseeds `random` itself.
    np.random.seed()
    torch.default_generator.seed()
    _, _, module, *sys.argv[1:] = argv  # PYTHON -m MODULE ARGUMENT...
    runpy.run_module(module, run_name="__main__", alter_sys=True)
