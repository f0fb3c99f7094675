"""The outputs, resumption and directory validation of `run` and `run_seeds`."""

import json
import math
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cl_prompts
from cl_prompts import UserError
from cl_prompts.laws.isolation import assert_identical
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.reporting.progress import Progress
from cl_prompts.runner import checkpoint
from cl_prompts.runner.task_loop import TaskLoop
from cl_prompts.storage.run_directory import RunDirectory
from cl_prompts.utils import devices
from tests.builders import get_small_settings, read_files, save_backbone


@pytest.fixture
def arguments(backbone, image_directory):
    return get_small_settings(backbone, epochs=1) | {"data": image_directory, "out": "run"}


def run_coda(arguments, **changes):
    return cl_prompts.run("coda", "folder", **arguments | changes)


def run_coda_seeds(arguments, seeds, **changes):
    return cl_prompts.run_seeds("coda", "folder", seeds=seeds, **arguments | changes)


def interrupt_after_one_task(arguments, **changes):
    write_checkpoint = checkpoint.write_checkpoint

    def write_and_interrupt(*args):
        write_checkpoint(*args)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "MIN_SAVE_INTERVAL_S", math.inf)
        patch.setattr(checkpoint, "write_checkpoint", write_and_interrupt)
        run_coda(arguments, **changes)


def test_run_writes_results_config_and_model(arguments):
    results = run_coda(arguments)
    assert results.pop("out") == "run"
    assert json.loads(Path("run/results.json").read_text()) == results
    file_names = {path.name for path in read_files(Path("run"))} - {".lock"}
    assert file_names == {"config.json", "results.json", "model.json", "weights.safetensors"}
    assert [len(row) for row in results["accuracy_matrix"]] == [1, 2, 3]
    assert results["final_accuracy"] > 90
    assert {"forgetting", "forgetting_per_step", "backward_transfer"} < results.keys()
    assert len(results["orthogonality_error"]) == 3
    assert (results["cut_down"], results["evaluated_on"]) == (False, "test")
    assert all(value > 0 for value in results["timing"].values())


def test_reported_accuracy_matches_the_saved_model(arguments, image_directory):
    results = run_coda(arguments, head="linear", seed=2, lr=0.02)
    model = cl_prompts.load("run/model")
    for names, accuracy in zip(
        results["task_classes"], results["accuracy_matrix"][-1], strict=True
    ):
        paths = [path for name in names for path in (image_directory / "test" / name).iterdir()]
        is_correct = [model.predict([path]) == [path.parent.name] for path in paths]
        assert accuracy == pytest.approx(100 * sum(is_correct) / len(is_correct))
    assert 0 < results["final_accuracy"] < 100


def test_run_neither_depends_on_nor_resets_the_global_seed(arguments):
    errors, random_values = [], []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        errors.append(run_coda(arguments, out=f"run-{global_seed}")["orthogonality_error"])
        random_values.append(torch.rand(()))
    assert errors[0] == errors[1]
    assert random_values[0] != random_values[1]


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *product(["coda", "vpt-deep", "frozen", "joint"], ["linear", "lda"]),
        *[("ease", "subspaces"), ("hide-prompt", "centroids"), ("replay", "linear")],
    ],
)
def test_estimated_pass_count_equals_the_actual_count(arguments, name, head, monkeypatch, capsys):
    pass_counts, progress_loggers = [], []

    def record_passes(progress, tower, inputs, features):
        progress_loggers.append(progress)
        pass_counts.append(
            len(features) * (1 + features.requires_grad * (2 if name in ("joint", "replay") else 1))
        )

    monkeypatch.setattr(Progress, "_count", record_passes)
    cl_prompts.run(name, "folder", **arguments | {"head": head, "epochs": 2, "batch_size": 10})
    assert sum(pass_counts) == progress_loggers[0]._passes
    assert "Estimated time on this hardware" in capsys.readouterr().err


@pytest.mark.parametrize("head", ["linear", "lda"])
def test_resumed_run_equals_an_uninterrupted_run(arguments, head, monkeypatch):
    arguments |= {"head": head, "seed": 1, "epochs": 2}
    run_coda(arguments, out="uninterrupted")
    run_task, task_indices = TaskLoop._run_task, []

    def run_task_and_interrupt_once(self, task):
        run_task(self, task)
        task_indices.append(task)
        if task_indices == list(range(interrupted_task + 1)):
            raise KeyboardInterrupt

    monkeypatch.setattr(TaskLoop, "_run_task", run_task_and_interrupt_once)
    for interrupted_task in (0, 2):
        task_indices.clear()
        directories = [Path(f"resumed-{interrupted_task}"), Path("uninterrupted")]
        with pytest.raises(KeyboardInterrupt):
            run_coda(arguments, out=directories[0])
        run_coda(arguments, out=directories[0])

        assert task_indices == [*range(interrupted_task + 1), *range(interrupted_task, 3)]
        assert_identical(*(load_file(path / "model/weights.safetensors") for path in directories))
        actual, expected = (json.loads((path / "results.json").read_text()) for path in directories)
        assert actual | {"timing": None} == expected | {"timing": None}


@pytest.mark.parametrize("head", ["linear", "lda"])
def test_saved_model_matches_the_in_memory_model(
    arguments, image_directory, stream, head, monkeypatch
):
    loops, run_tasks = [], TaskLoop.run_tasks
    monkeypatch.setattr(
        TaskLoop, "run_tasks", lambda self, *args: loops.append(self) or run_tasks(self, *args)
    )
    run_coda(arguments, head=head)
    pixels = torch.stack([item[0] for task in stream.test_stream for item in task.dataset])
    with torch.no_grad():
        expected = loops[0].strategy.model.eval()(pixels)
    loaded = cl_prompts.load("run/model", device="cpu")
    assert_identical(loaded.logits(sorted(image_directory.glob("test/*/*.png"))), expected)


def test_finished_run_is_not_repeated(arguments):
    first, files = run_coda(arguments), read_files(Path("run"))
    assert run_coda(arguments, micro_batch=2) == first
    assert read_files(Path("run")) == files


@pytest.mark.parametrize("is_finished", [False, True])
def test_different_run_in_the_same_directory_is_rejected(arguments, image_directory, is_finished):
    (run_coda if is_finished else interrupt_after_one_task)(arguments)
    files = read_files(Path("run"))
    write_synthetic_images(
        shutil.copytree(image_directory, Path("edited")) / "train", 1, ["red"], seed=7
    )
    for change, message in [
        ({"lr": 0.5}, "lr is 0.001 there and 0.5 now"),
        ({"seed": 4}, "seed is 0 there and 4 now"),
        ({"precision": "bf16"}, "precision is fp32 there and bf16 now"),
        ({"data": "edited"}, "the images or their classes have changed"),
    ]:
        with pytest.raises(UserError, match=message):
            run_coda(arguments, **change)
    with pytest.raises(UserError, match="holds a run of one seed"):
        run_coda_seeds(arguments, [0, 1])
    assert read_files(Path("run")) == files


@pytest.mark.parametrize("name", ["results.json", "config.json", "model"])
def test_unrelated_files_are_not_overwritten(arguments, name):
    Path("run").mkdir()
    Path("run", name).write_text("{}")
    with pytest.raises(UserError, match=name):
        run_coda(arguments)
    assert read_files(Path("run")) == {Path("run", name): b"{}"}


def test_repeated_command_reuses_its_default_directory(arguments):
    first, repeated, other = (run_coda(arguments, out=None, lr=lr)["out"] for lr in (0.1, 0.1, 0.2))
    assert first == repeated != other
    assert first.startswith("runs/coda-folder-")


def test_resumed_run_keeps_its_resolved_precision(arguments, monkeypatch):
    choose_precision = devices.choose_precision
    with monkeypatch.context() as patch:
        patch.setattr(devices, "choose_precision", lambda name, device: "bf16")
        interrupt_after_one_task(arguments, precision="auto")
    monkeypatch.setattr(
        devices,
        "choose_precision",
        lambda name, device: choose_precision(name.replace("auto", "fp32"), device),
    )
    run_coda(arguments, precision="auto")
    assert json.loads(Path("run/model/model.json").read_text())["precision"] == "bf16"


def test_truncated_checkpoint_is_reported_and_preserved(arguments):
    interrupt_after_one_task(arguments)
    path = Path("run/checkpoint.safetensors")
    path.write_bytes(truncated := path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is damaged"):
        run_coda(arguments)
    assert path.read_bytes() == truncated


def test_full_disk_preserves_the_last_checkpoint(arguments, monkeypatch):
    interrupt_after_one_task(arguments)
    files = read_files(Path("run"))

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", raise_disk_full)
        run_coda(arguments)
    assert read_files(Path("run")) == files
    assert len(run_coda(arguments)["accuracy_matrix"]) == 3


def test_changed_backbone_weights_prevent_resuming(arguments):
    name = save_backbone(Path("vit"))
    interrupt_after_one_task(arguments, backbone=name)
    save_backbone(Path("vit"), seed=1)
    with pytest.raises(UserError, match="weights have changed"):
        run_coda(arguments, backbone=name)


def test_concurrent_writer_is_rejected(arguments):
    with (
        RunDirectory(Path("run")).lock(),
        pytest.raises(UserError, match="Another run is writing"),
    ):
        run_coda(arguments)


def test_run_seeds_equals_single_runs_and_writes_a_summary(arguments):
    summary = run_coda_seeds(arguments, [1, 0], head="linear")
    single_runs = [
        run_coda(arguments, head="linear", seed=seed, out=f"single-{seed}") for seed in (0, 1)
    ]
    first, second = (results["final_accuracy"] for results in single_runs)
    assert summary["final_accuracy"]["values"] == [first, second]
    assert summary["final_accuracy"]["std"] == pytest.approx(abs(first - second) / 2)
    weights = [load_file(f"run/seed-{seed}/model/weights.safetensors") for seed in (0, 1)]
    assert not weights[0]["linear.weight"].equal(weights[1]["linear.weight"])

    assert run_coda_seeds(arguments, [1, 2], head="linear")["seeds"] == [0, 1, 2]
    with pytest.raises(UserError, match="head is linear there and lda now"):
        run_coda_seeds(arguments, [3, 4])
    with pytest.raises(UserError, match="holds several seeds"):
        run_coda(arguments, head="linear")
