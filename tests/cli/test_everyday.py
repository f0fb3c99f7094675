"""The `learn` and `predict` commands."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

import cl_prompts
from tests.builders import get_small_settings
from tests.cli.test_commands import invoke_cli

pytestmark = pytest.mark.xdist_group("learn-predict")  # build `shared_model` on one worker only


@pytest.fixture(scope="module")
def shared_model(backbone, image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("learned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("CLPROMPTS_DATA", str(directory / "data-root"))
        result = invoke_cli(f"learn model {image_directory} --backbone {backbone} --precision fp32")
    return directory / "model", result


@pytest.fixture
def learn_result(shared_model):
    """Copy the model to the working directory, and return the result of its `learn` command."""
    directory, result = shared_model
    shutil.copytree(directory, "model")
    return result


def test_learn_prints_its_report_to_stdout(learn_result, image_directory):
    assert learn_result.stdout.splitlines() == [
        "Learned 56 images.",
        "New: blue, cyan, green, pink, red, white, yellow.",
        "Held-out accuracy: 100.0% of 7 images; 100.0% averaged over classes.",
        "Test accuracy: 100.0% of 21 images; 100.0% averaged over classes.",
        "model knows 7 classes.",
    ]
    repeated = invoke_cli(f"learn model {image_directory}/train")
    assert "Skipped 56 images: already learned" in repeated.stdout
    assert "model is unchanged" in repeated.stdout
    assert (
        json.loads(invoke_cli(f"learn model {image_directory}/train --json").stdout)["images"] == 0
    )


def test_predict_accepts_files_and_directories_at_any_batch_size(learn_result, image_directory):
    command = f"predict model {image_directory}/test/red/1.png {image_directory}/test --json"
    rows, unbatched = (
        [json.loads(row) for row in invoke_cli(command + options).stdout.splitlines()]
        for options in ("", " --batch-size 1 --top-k 99")
    )
    files = [image_directory / "test/red/1.png", *sorted(image_directory.glob("test/*/*"))]
    assert [list(row) for row in rows] == [["path", "label", "probability", "known_score"]] * 22
    assert [(row["path"], row["label"]) for row in rows] == [(str(f), f.parent.name) for f in files]
    expected = cl_prompts.load("model").probabilities(files).sort(descending=True).values
    probabilities = [[each["probability"] for each in row["top"]] for row in unbatched]
    assert_close(expected.new_tensor(probabilities), expected, atol=1e-4, rtol=0)
    assert_close(expected.new_tensor([row["probability"] for row in rows]), expected[:, 0])


@pytest.mark.parametrize("head", ["linear", "ncm"])
def test_predict_accepts_the_model_of_a_run(head, backbone, image_directory):
    settings = get_small_settings(backbone, head=head, lr=0.02, min_classes=2)
    cl_prompts.run("coda-plus", "folder", data=image_directory, out="run", **settings)
    result = invoke_cli(f"predict run/model {image_directory}/test/red/0.png --top-k 2")
    _, first, probability, second, _ = result.stdout.split("\t")
    assert (
        first
        == cl_prompts.load("run/model").predict([image_directory / "test/red/0.png"])[0]
        != second
    )
    assert float(probability) > 0.4  # uncalibrated cosines would give about a seventh
    assert not result.stderr


def test_unreadable_image_is_reported_and_the_rest_are_classified(learn_result, image_directory):
    shutil.copytree(image_directory / "test/red", "new")
    Path("new/1.png").write_bytes(b"")
    for size in (1, 3):
        result = invoke_cli(f"predict model new --batch-size {size}")
        rows = [row.split("\t")[:2] for row in result.stdout.splitlines()]
        assert rows == [["new/0.png", "red"], ["new/2.png", "red"]]
        assert "new/1.png" in result.stderr
        assert result.exit_code == 1
    Path("empty").mkdir()
    assert "empty holds no images" in invoke_cli("predict model empty").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_non_utf8_class_name_round_trips(backbone, image_directory):
    shutil.copytree(image_directory / "test/red", os.fsdecode(b"new/caf\xe9"))
    assert invoke_cli(f"learn model new --backbone {backbone}").exit_code == 0
    assert invoke_cli("predict model new").stdout.split("\t")[1] == r"caf\udce9"


def test_control_characters_in_class_names_are_escaped(backbone, image_directory):
    name = "a\tb\n\x1b[31m"
    shutil.copytree(image_directory / "test/red", Path("new", name))
    assert "\x1b" not in invoke_cli(f"learn model new --backbone {backbone}").stdout
    lines = invoke_cli("predict model new").stdout.splitlines()
    assert [command.split("\t")[1] for command in lines] == [r"a\tb\n\x1b[31m"] * 3
    assert json.loads(invoke_cli("predict model new --json").stdout.split("\n")[0])["label"] == name
