"""Exit statuses, stop signals and sbatch scripts, with stub runs and stub Slurm commands."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import cl_prompts
from cl_prompts import UserError
from cl_prompts.sweeps.grid import Trial

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell and signals")

STUB_RUN = """
import os, time
for name, pid in (("parent-pids", os.getppid()), ("run-pids", os.getpid())):
    with open(name, "a") as file:
        print(pid, file=file)
time.sleep(60)
"""
SWEEP_PROGRAM = """
import signal, sys
from cl_prompts.cli import main
from cl_prompts.sweeps.grid import Trial
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
Trial.build_command = lambda *_: [sys.executable, "-m", "stub_run"]
main()
"""


@pytest.fixture(autouse=True)
def stub_slurm(isolated_environment, monkeypatch):
    Path("grid.toml").write_text('strategies = ["coda"]\nseeds = [0, 1]')
    Path("stub_run.py").write_text(STUB_RUN)
    scripts = {
        "sbatch": 'cp "$1" submitted.sh; echo Submitted batch job 7',
        "scancel": 'echo "$@" >> cancelled',
    } | dict.fromkeys(["srun", "squeue", "sacct"], "true")
    Path("bin").mkdir()
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)


def wait_until(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within {timeout_s} s"
        time.sleep(0.02)


def read_run_pids(name="run-pids"):
    path = Path(name)
    return list(map(int, path.read_text().split())) if path.exists() else []


def is_running(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def signal_sweep(options, is_ready, signal_number):
    argv = [sys.executable, "-c", SWEEP_PROGRAM, "sweep", "grid.toml", *options]
    with subprocess.Popen(argv) as process:
        try:
            wait_until(is_ready)
            process.send_signal(signal_number)
            assert process.wait(15) != 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("options", "run_count", "signal_name"),
    [
        ("--device cpu", 1, "SIGTERM"),
        ("--device cpu", 1, "SIGINT"),
        ("--device cpu --device cpu", 2, "SIGHUP"),
        ("--slurm-set cluster=local --slurm-set gpus_per_node=none", 2, "SIGTERM"),
    ],
)
def test_stop_signal_terminates_runs(options, run_count, signal_name):
    signal_number = signal.Signals[signal_name]
    try:
        signal_sweep(options.split(), lambda: len(read_run_pids()) == run_count, signal_number)
        wait_until(lambda: not any(map(is_running, read_run_pids())), timeout_s=5)
        assert len(read_run_pids()) == run_count
        wait_until(lambda: not any(map(is_running, read_run_pids("parent-pids"))), timeout_s=15)
    finally:
        for pid in filter(is_running, read_run_pids()):
            os.kill(pid, signal.SIGKILL)


def test_sigterm_cancels_jobs_and_script_quotes_text():
    text = 'it\'s a "b" $(c)'
    options = ["--out", text, "--slurm-set", f"slurm_comment={text} 5%"]
    signal_sweep(options, Path("submitted.sh").exists, signal.SIGTERM)
    assert Path("cancelled").read_text().split() == ["7_0", "7_1"]
    words = shlex.split(Path("submitted.sh").read_text())
    assert f"--comment={text} 5%" in words
    assert str(Path(text, "slurm").absolute()) in words


@pytest.mark.parametrize(("exit_status", "expected_state"), [(0, "success"), (3, "error")])
def test_job_reports_exit_status_of_run(exit_status, expected_state, monkeypatch):
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr(Trial, "build_command", lambda *_: ["sh", "-c", f"exit {exit_status}"])
    cl_prompts.sweep("grid.toml", seeds=[0], slurm={"cluster": "local", "gpus_per_node": None})
    (path,) = Path("runs/grid/slurm").glob("*_result.pkl")
    assert submitit.core.utils.pickle_load(path)[0] == expected_state


@pytest.mark.parametrize(
    ("output_directory", "parameters", "message"),
    [
        ("a\nb", {}, "another --out"),
        ("100%j", {}, "another --out"),
        ("out", {"slurm_partition": "a\nb"}, "slurm_partition contains"),
        ("out", {"slurm_additional_parameters": {"a\nb": 1}}, "additional_parameters contains"),
    ],
)
def test_sbatch_syntax_in_text_is_refused(output_directory, parameters, message):
    with pytest.raises(UserError, match=message):
        cl_prompts.sweep("grid.toml", out=output_directory, slurm=parameters)
    assert not Path("submitted.sh").exists()
