"""Every stored model takes every command, or is refused with the reason."""

import json
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

import cl_prompts
from cl_prompts.backbones import load_backbone
from cl_prompts.laws.synthetic_images import write_synthetic_images
from tests.cli.test_commands import invoke_cli
from tests.storage.test_stored import IMAGES, STORED, read_json

ALL_MODELS = sorted(
    path.parent.relative_to(STORED).as_posix() for path in STORED.rglob("model.json")
)
# tests/api has the commands that the heads of these baselines refuse.
MODELS = [
    name for name in ALL_MODELS if Path(name).name not in ("ease", "hide-prompt", "s-prompts")
]
PLAIN_VITS = {"format-1/methods/finetune", "format-1/methods/frozen", "format-1/heads/aligned"}
PLAIN_VITS |= {f"format-2/methods/{name}" for name in ("inflora", "sd-lora", "e2-lora")}


@pytest.fixture(scope="module")
def clip_spec(clip):
    return {"name": clip, "weights_sha256": load_backbone(clip).origin.weights_sha256}


@pytest.fixture
def copy_model(clip_spec):
    def copy(name):
        shutil.copytree(STORED / "format-1/vit", "vit")
        shutil.copytree((STORED / name).parent, "parent")  # it may have the run's config.json
        path = Path("parent", Path(name).name, "model.json")
        if "/clip/" in name:  # its backbone is too large to store
            metadata = read_json(path)
            path.write_text(json.dumps(metadata | {"backbone": metadata["backbone"] | clip_spec}))
        return path.parent

    return copy


def run_command(*arguments):
    result = invoke_cli("", *arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", MODELS)
def test_stored_model_takes_every_command(name, copy_model):
    model = copy_model(name)
    names = [each["name"] for each in json.loads(run_command("show", model, "--json"))["classes"]]
    images = write_synthetic_images(Path("images"), 19, ["red"], seed=77) / "red"
    report = json.loads(run_command("evaluate", model, images, "--label", names[0], "--json"))
    assert report["images"] == 19
    expected = run_command("predict", model, images, "--csv")
    for command, *arguments in (
        ["rename", names[0], "apple"],
        ["rename", names[0], names[1], "--merge"],
        ["remove", names[0]],
        ["calibrate", images, "--label", names[0]],
    ):
        run_command(command, model, *arguments)
        if command != "rename":
            run_command("predict", model, images / "0.png")
        run_command("undo", model)
    assert run_command("predict", model, images, "--csv") == expected
    result = invoke_cli("export", model, "out", "--format", "timm")
    assert result.exit_code == 0 if name in PLAIN_VITS else "not a plain timm" in result.stderr


@pytest.mark.parametrize(
    "name", [name for name in ALL_MODELS if name.startswith("format-2/methods/")]
)
def test_later_method_reproduces_stored_logits(name, copy_model):
    logits = cl_prompts.load(copy_model(name), device="cpu").module(IMAGES)
    expected = read_json("parent/logits.json")[Path(name).name]
    assert_close(logits, IMAGES.new_tensor(expected), rtol=1e-3, atol=0.05)


def test_edited_model_reproduces_stored_state(copy_model):
    classifier = cl_prompts.load(copy_model("format-2/edited/model"), device="cpu")
    expected = read_json("parent/expected.json")
    assert_close(
        classifier.module(IMAGES), IMAGES.new_tensor(expected["logits"]), rtol=1e-4, atol=0.05
    )
    assert classifier.known_scores(IMAGES).tolist() == pytest.approx(expected["scores"], abs=1e-3)
    assert classifier.describe() == expected["description"] | {
        "backbone": classifier.metadata.backbone.name
    }
    assert [] in classifier.metadata.task_classes
