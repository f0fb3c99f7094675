"""The upgrades from format 1 that the files in `stored/format-1` do not cover."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import cl_prompts
from cl_prompts import recipes
from cl_prompts.data.datasets.bongard import SPLITS
from cl_prompts.laws.isolation import assert_identical
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.storage import migrations, model_files
from tests.builders import draw_images, get_small_settings
from tests.grounding.conftest import causal_backbone, lines  # noqa: F401
from tests.storage.test_integrity import edit_json
from tests.storage.test_stored import STORED, read_json

TOTALS = {"train_images": 4, "train_s": 1, "eval_images": 4, "eval_s": 1, "wall_s": 1000}
TOTALS |= {"peak_memory_mb": 1}
PREFIXED_NAMES = ["002.sea_lion", "1. cat", "n02085620-Chihuahua"]
FORMAT_1_WORDS = ["sea lion", "1. cat", "n02085620-Chihuahua"]


def revert_to_checkpoint(record, tensors, **header):
    """Replace the results and model in `run/` with a checkpoint in the layout of format 1."""
    weights_sha256 = read_json("run/config.json")["weights_sha256"]
    header |= {"format_version": 1, "weights_sha256": weights_sha256}
    header["record"] = record | {"totals": TOTALS}
    save_file(tensors, "run/checkpoint.safetensors", {"clprompts": json.dumps(header)})
    Path("run/results.json").unlink()
    shutil.rmtree("run/model", ignore_errors=True)


def test_run_in_default_directory_resumes(capsys):
    shutil.copytree(STORED / "format-1", ".", dirs_exist_ok=True)
    Path("runs").mkdir()
    directory = shutil.move("stopped", Path("runs/recipe-digits-5-0123abcd"))
    assert cl_prompts.run("recipe.toml")["out"] == str(directory)
    assert "Resuming after task 2 of 5" in capsys.readouterr().err


@pytest.mark.parametrize("training", [{}, {"shots": 1, "epochs": 1}], ids=["zero-shot", "tuned"])
def test_grounding_checkpoint_resumes(training, causal_backbone, lines):  # noqa: F811
    arguments = {"backbone": causal_backbone, "device": "cpu", "data": "lines.jsonl", "out": "run"}
    arguments |= training
    expected = cl_prompts.run("cpt", "expressions", **arguments)["split_accuracy"]
    tensors = load_file("run/model/weights.safetensors") if training else {}
    tensors = {name: tensor * 1.0001 for name, tensor in tensors.items()}  # unlike a new training
    revert_to_checkpoint({"right": {"val": 1}}, tensors)
    results = cl_prompts.run("cpt", "expressions", **arguments)
    assert results["split_accuracy"] == expected | {"val": 25}
    assert results["timing"]["wall_s"] >= TOTALS["wall_s"]
    if training:
        assert_identical(load_file("run/model/weights.safetensors"), tensors)


def test_bongard_checkpoint_resumes(clip):
    root = write_synthetic_images(Path("bongard-hoi"), 7, ["red", "blue"])
    sides = [[{"im_path": f"./{c}/{index}.png"} for index in range(7)] for c in ("red", "blue")]
    for split in SPLITS:
        (root / f"bongard_hoi_test_{split}.json").write_text(json.dumps([[*sides, "red"]] * 2))
    arguments = {"backbone": clip, "device": "cpu", "data": ".", "out": "run", "tuning_steps": 1}
    expected = cl_prompts.run("tpt", "bongard-hoi", **arguments)["split_accuracy"]
    revert_to_checkpoint({"counts": dict.fromkeys(SPLITS, (0, 0)) | {SPLITS[0]: (1, 2)}}, {})
    results = cl_prompts.run("tpt", "bongard-hoi", **arguments)
    assert results["split_accuracy"] == expected | {SPLITS[0]: 25}
    assert results["timing"]["wall_s"] >= TOTALS["wall_s"]


def test_text_head_keeps_the_words_of_prefixed_class_names(clip, image_directory):
    for name, colour in zip(PREFIXED_NAMES, ("red", "green", "blue"), strict=True):
        shutil.copytree(image_directory / "train" / colour, Path("images", name))
    arguments = get_small_settings(clip, data="images", out="run", tasks=1, epochs=1)
    cl_prompts.run("coop", "folder", **arguments)
    images, current = draw_images(2), cl_prompts.load("run/model")
    expected_words = dict(zip(PREFIXED_NAMES, FORMAT_1_WORDS, strict=True))

    edit_json("run/model/model.json", "format_version", 1)
    upgraded = cl_prompts.load("run/model")
    assert upgraded.model.class_words == expected_words
    expected_logits = upgraded.module(images)
    assert not expected_logits.allclose(current.module(images))
    upgraded.save("saved")
    assert read_json("saved/model.json")["format_version"] == 2
    assert_close(cl_prompts.load("saved").module(images), expected_logits)

    record = {"counts": [[[1, 2]]], "orthogonality_error": []}
    history = current.model.get_task_history()
    del history["class_words"]
    revert_to_checkpoint(record, current.model.get_learned_state(), train_iterations=3, **history)
    assert cl_prompts.run("coop", "folder", **arguments)["accuracy_matrix"] == [[50]]
    assert_close(cl_prompts.load("run/model").module(images), expected_logits)


@pytest.mark.parametrize(
    ("directory", "key", "value"),
    [("learned/model", "adapted_tasks", 3), ("finished/model", "ortho_weight", 0.25)],
)
def test_missing_prompt_option_is_taken_from_settings(directory, key, value):
    shutil.copytree(STORED / "format-1", ".", dirs_exist_ok=True)
    edit_json("learned/model/model.json", "settings.adapted_tasks", 3)
    edit_json("finished/config.json", "settings.ortho_weight", 0.25)
    assert model_files.read_model(Path(directory)).metadata.prompts[key] == value


@pytest.mark.parametrize("head", ["aligned", "lda"])
def test_only_aligned_runs_resume_with_full_covariances(head):
    settings = recipes.resolve_settings("coda", "digits-5", {"head": head})
    stored = settings.model_dump(exclude={"alignment_rank", "alignment_samples"})
    resumed = migrations.apply_legacy_values(settings, stored)
    expected = (0, 256) if head == "aligned" else (64, 64)
    assert (resumed.alignment_rank, resumed.alignment_samples) == expected
    assert migrations.upgrade_settings(type(settings), stored) == dict(resumed)


def test_model_with_full_covariances_is_updated(image_directory):
    shutil.copytree(STORED / "format-1", ".", dirs_exist_ok=True)
    shutil.copytree(STORED / "format-2/methods/e2-lora", "model")
    class_count = len(read_json("model/model.json")["class_names"])
    cl_prompts.learn("model", image_directory / "train", epochs=1, device="cpu")
    updated = cl_prompts.load("model")
    assert len(updated.model.head.scatters) == len(updated.class_names) > class_count
    assert read_json("model/model.json")["settings"]["alignment_samples"] == 256
