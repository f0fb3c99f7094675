import json
import re
import time
from functools import partial
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import cl_prompts
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.reporting.wandb_logger import WandbLogger
from cl_prompts.runner.task_loop import TaskLoop
from tests.builders import get_small_settings
from tests.cli.test_commands import invoke_cli
from tests.test_examples import LORA


def read_records(path):
    """Yield the records of an offline run: a LevelDB log of protobuf messages in 32 KB blocks."""
    content, position, message = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (padding := -position % 2**15) and padding < 7:
            position += padding
            continue
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        is_last_part = content[position + 6] in (1, 4)
        message += content[position + 7 : position + 7 + length]
        position += 7 + length
        if is_last_part:
            yield Record.FromString(message)
            message = b""


def parse_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture
def run(backbone, image_directory, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path("wandb-home").resolve()))
    settings = get_small_settings(backbone, data=image_directory, out="run")
    yield partial(cl_prompts.run, "coda", "folder", **settings)
    wandb.teardown()


def read_attempts():
    assert wandb.run is None
    wandb.teardown()
    return [
        list(read_records(path)) for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    ]


def test_offline_client_receives_config_curves_and_scores(run, image_directory):
    results = run(wandb=True)
    (records,) = read_attempts()
    run = next(record.run for record in records if record.HasField("run"))
    assert run.project == "clprompts"
    assert re.fullmatch(rf"coda-folder-{image_directory.name}-[0-9a-f]{{6}}", run.run_group)
    assert parse_items(run.config.update)["epochs"] == 2

    history = [parse_items(record.history.item) for record in records if record.HasField("history")]
    curve = {row["task"]: row[key] for row in history if (key := "task/average_accuracy") in row}
    expected = {len(row): sum(row) / len(row) for row in results["accuracy_matrix"]}
    assert curve == pytest.approx(expected)
    assert [row["epoch"] for row in history if "epoch/loss" in row] == [1, 2, 3, 4, 5, 6]
    summary = parse_items(item for record in records for item in record.summary.update)
    assert summary["final_accuracy"] == results["final_accuracy"]
    assert summary["timing"] == results["timing"]
    assert not [record for record in records if record.artifact.type == "model"]

    media = next(Path("run/wandb").glob("offline-run-*/files/media"))
    image_keys = {path.name.rsplit("_", 2)[0] for path in media.glob("images/*")}
    assert image_keys == {"accuracy_matrix", "component_use"}  # no data set images
    cells = json.loads(next(media.glob("table/accuracy_matrix*")).read_text())["data"]
    assert [cell[2] for cell in cells] == [x for row in results["accuracy_matrix"] for x in row]


def test_data_sets_and_overrides_are_distinguished_without_paths(run, backbone, monkeypatch):
    started = []
    for seed, rank in enumerate([2, 8]):
        data = write_synthetic_images(Path(f"private-{seed}/images"), 5, ["red", "blue"], seed=seed)
        monkeypatch.setattr("sys.argv", ["clprompts", "--data", str(data.resolve())])
        settings = get_small_settings(backbone, tasks=1, rank=rank, wandb=True, data=data.resolve())
        cl_prompts.run(LORA, "folder", out=f"run-{seed}", **settings)
        wandb.teardown()
        (path,) = Path(f"run-{seed}/wandb").glob("offline-run-*/*.wandb")
        records = list(read_records(path))
        started.append(next(record.run for record in records if record.HasField("run")))
        assert f"rank={rank}" in started[-1].job_type and len(started[-1].job_type) <= 64
        assert parse_items(started[-1].config.update)["method"] == "lora.py"
        # An artifact's record tells the local uploader where its files are.
        content = b"".join(r.SerializeToString() for r in records if not r.HasField("artifact"))
        content += b"".join(file.read_bytes() for file in path.parent.glob("files/*.*"))
        for private in ("private-", LORA.parent, Path(backbone).parent.name, Path.cwd()):
            assert str(private).encode() not in content, private
    first, second = started
    assert first.run_group != second.run_group and first.display_name != second.display_name


def test_resumed_run_reuses_its_id_and_uploads_the_model(run, monkeypatch):
    run_task = TaskLoop._run_task
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            TaskLoop, "_run_task", lambda self, task: 1 / 0 if task else run_task(self, task)
        )
        run(wandb="model")
    time.sleep(1)  # run directory names have a resolution of 1 s
    run(wandb="model")
    first, second = read_attempts()
    assert [record.exit.exit_code for record in first if record.HasField("exit")] == [1]
    assert len({record.run.run_id for record in first + second if record.HasField("run")}) == 1
    history = [parse_items(record.history.item) for record in second]
    assert [row["epoch"] for row in history if "epoch/loss" in row] == [3, 4, 5, 6]
    (model,) = [record.artifact for record in second if record.artifact.type == "model"]
    assert {"model.json", "weights.safetensors"} <= {each.path for each in model.manifest.contents}


@pytest.mark.parametrize("target", [(wandb, "init"), (wandb.Run, "log")])
def test_wandb_error_does_not_abort_training(target, run, monkeypatch, caplog):
    monkeypatch.setattr(*target, lambda *arguments, **options: 1 / 0)
    assert len(run(wandb=True)["accuracy_matrix"]) == 3
    assert caplog.text.count("Continuing without W&B") == 1
    assert wandb.run is None


@pytest.mark.parametrize("is_sweep_agent", [False, True])
def test_callers_run_stays_open_and_gets_no_metrics(is_sweep_agent, run, monkeypatch):
    if is_sweep_agent:
        monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
        monkeypatch.setenv("WANDB_RUN_ID", "assigned")
    with wandb.init() as callers_run:
        run(wandb=True)
        logger = WandbLogger()
        assert logger.run.id != callers_run.id
        logger.log_single_metric("epoch/loss", 1.0, 1)
        logger.finish()
        assert wandb.run is callers_run
        callers_run.log({"caller": 1})
    (records,) = read_attempts()
    assert any("epoch/loss" in parse_items(record.history.item) for record in records)
    (path,) = Path("wandb").glob(f"offline-run-*/run-{callers_run.id}.wandb")
    keys = {key for record in read_records(path) for key in parse_items(record.history.item)}
    assert {key for key in keys if not key.startswith("_")} == {"caller"}


def test_sweep_agent_run_receives_the_scores(run, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "assigned")
    results = run(wandb=True)
    (records,) = read_attempts()
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.run_id, started.sweep_id) == ("assigned", "sweep")
    summary = parse_items(item for record in records for item in record.summary.update)
    assert summary["final_accuracy"] == results["final_accuracy"]


def test_sweep_agent_arguments_override_any_setting(backbone, image_directory):
    overrides = {
        "lr": 1e-05,
        "flip": False,
        "prompt_blocks": [1, 2],
        "clip_norm": None,
        "epochs": 1,
    }
    pairs = [
        f"{key}={value}" for key, value in overrides.items()
    ]  # the format of ${args_no_hyphens}
    command = f"run l2p --data {image_directory} --backbone {backbone} --out run"
    assert invoke_cli(command, *pairs, "seed=3", "strategy=coda", "scenario=folder").exit_code == 0
    config = json.loads(Path("run/config.json").read_text())
    assert config["settings"] | overrides == config["settings"]
    assert (config["seed"], config["strategy"]) == (3, "coda")
