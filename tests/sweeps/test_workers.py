"""Runs in a worker, compared with separate commands."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cl_prompts
from cl_prompts.laws.isolation import assert_identical
from cl_prompts.storage.model_files import read_model
from cl_prompts.sweeps.processes import Command
from cl_prompts.sweeps.workers import ForkingWorker, Worker, stop_workers
from tests.builders import get_small_settings
from tests.sweeps.test_launchers import wait_until
from tests.test_examples import LORA

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks runs")

# It changes global state, allocates memory and dies. Only a run, not the sweep, builds prompts.
CRASHING_METHOD = """
import os, signal, numpy, torch
from cl_prompts.prompts import Prompts
from cl_prompts.registry import Method

class CrashingPrompts(Prompts):
    def __init__(self, tower):
        torch.set_default_dtype(torch.float64)
        ballast = torch.ones(2**26)
        print("server", os.getppid(), "draw", numpy.random.rand(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

method = Method(prompts=CrashingPrompts)
"""


@requires_linux
def test_run_after_crashes_equals_a_separate_command(backbone, image_directory):
    Path("crash.py").write_text(CRASHING_METHOD)
    Path("grid.toml").write_text(
        f'strategies = ["crash.py", "{LORA}"]\nscenarios = ["folder"]\nseeds = [0, 1]'
    )
    arguments = get_small_settings(backbone, data=image_directory, epochs=1, wandb=True)
    commands = cl_prompts.sweep("grid.toml", out="separate", dry_run=True, **arguments)["left"]
    # A direct child would inherit this process's peak memory.
    subprocess.run(["sh", "-c", '"$@" && true', "sh", *commands[-1]], check=True)
    outcome = cl_prompts.sweep("grid.toml", out="swept", **arguments)
    assert [path.parent.name for path in outcome["failed"]] == ["crash", "crash"]

    logs = [path.read_text() for path in Path("swept/folder/crash").glob("*.log")]
    first, second = (re.search(r"server (\d+) draw (\S+)", log) for log in logs)
    assert first[1] == second[1] and first[2] != second[2]
    directories = [Path(root, "folder/lora/seed-1") for root in ("swept", "separate")]
    actual, expected = (json.loads((d / "results.json").read_text()) for d in directories)
    actual_peak, expected_peak = (r.pop("timing")["peak_memory_mb"] for r in (actual, expected))
    assert actual == expected
    assert 0.4 < actual_peak / expected_peak < 1.1  # a fork maps only the library pages it uses
    assert_identical(*(read_model(directory / "model").tensors for directory in directories))
    assert len(list(directories[0].glob("wandb/offline-run-*/*.wandb"))) == 1
    log = directories[0].with_suffix(".log").read_text()
    assert "Seed 1:" in log and "Final accuracy" in log and "Seed 0:" not in log


@pytest.mark.parametrize(
    "worker_class", [Worker, pytest.param(ForkingWorker, marks=requires_linux)]
)
def test_worker_passes_arguments_and_survives_the_end_of_its_server(worker_class):
    Path("stub_run.py").write_text("import os, sys; print(os.environ['STUB'], *sys.argv[1:])")
    worker = worker_class("cpu", {"STUB": "default"})

    def execute(name):
        worker.submit(Command([sys.executable, "-m", "stub_run", name], Path("logs", name)))
        wait_until(worker.poll)

    try:
        execute("first")
        if worker_class is ForkingWorker:
            worker.run_process.parent().kill()
        execute("second")
        execute("third")
    finally:
        stop_workers([worker])
    for name in ("first", "second", "third"):
        assert Path("logs", name).read_text() == f"default {name}\n"
