"""Updates retain the accuracy of earlier classes, and small samples are not overconfident."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file, save_file

import cl_prompts
from cl_prompts.laws.isolation import assert_identical, copy_state_dict
from cl_prompts.laws.synthetic_images import write_synthetic_images

OLD_CLASSES, NEW_CLASSES = ["blue", "green", "red"], ["cyan", "pink"]
CODA_PLUS = {"strategy": "coda-plus", "min_classes": 2}


@pytest.fixture
def learn_colours(backbone):
    def learn(colours, image_count=10, **settings):
        directory = write_synthetic_images(
            Path(colours[0]), image_count, colours, seed=len(colours)
        )
        return cl_prompts.learn("model", directory, backbone=backbone, batch_size=4, **settings)

    return learn


def compute_accuracy(image_directory, colours):
    files = [file for colour in colours for file in image_directory.glob(f"test/{colour}/*")]
    names = cl_prompts.load("model").predict(files)
    return fmean(name == file.parent.name for name, file in zip(names, files, strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        CODA_PLUS,
        CODA_PLUS | {"head": "ridge", "ridge_features": 64},
        CODA_PLUS | {"head": "ncm", "drift_correction": False},
        {"strategy": "finetune"},
    ],
    ids=str,
)
def test_destructive_update_falls_back_to_head_only(settings, learn_colours, image_directory):
    learn_colours(OLD_CLASSES, **settings)
    report = learn_colours(NEW_CLASSES, lr=0.1 if "finetune" in settings.values() else 10.0)
    assert compute_accuracy(image_directory, OLD_CLASSES + NEW_CLASSES) == 1
    assert (report["adapted"], report["fell_back"]) == (False, True)
    assert report["estimated_drop"] > 12


def test_harmless_update_adapts(learn_colours, image_directory):
    learn_colours(OLD_CLASSES)
    report = learn_colours(NEW_CLASSES, lr=1e-3)
    assert (report["adapted"], report["fell_back"]) == (True, False)
    assert compute_accuracy(image_directory, OLD_CLASSES + NEW_CLASSES) == 1


def test_fallback_preserves_shared_prompt_and_later_update_trains_it(learn_colours):
    learn_colours(OLD_CLASSES, strategy="vpt-deep")
    prompts = copy_state_dict(cl_prompts.load("model").model.prompts)
    assert learn_colours(NEW_CLASSES, lr=1e5)["fell_back"]
    assert_identical(copy_state_dict(cl_prompts.load("model").model.prompts), prompts)
    assert learn_colours(["white", "yellow"])["adapted"]
    tuned = copy_state_dict(cl_prompts.load("model").model.prompts)
    assert not any(tuned[name].equal(prompts[name]) for name in prompts)


def test_destructive_text_prompt_update_falls_back(clip):
    settings = {"strategy": "coop", "backbone": clip, "batch_size": 8, "lr": 0.05, "epochs": 10}
    cl_prompts.learn("model", write_synthetic_images(Path("first"), 10, OLD_CLASSES), **settings)
    prompts = copy_state_dict(cl_prompts.load("model").model.prompts)
    images = write_synthetic_images(Path("second"), 10, NEW_CLASSES)
    assert cl_prompts.learn("model", images, lr=50)["fell_back"]
    assert_identical(copy_state_dict(cl_prompts.load("model").model.prompts), prompts)


@pytest.mark.parametrize("is_stored_uncalibrated", [False, True])
def test_one_image_per_class_is_not_overconfident(
    is_stored_uncalibrated, learn_colours, image_directory
):
    learn_colours(OLD_CLASSES, image_count=1)
    if is_stored_uncalibrated:
        metadata = json.loads(Path("model/model.json").read_text())
        state = load_file(Path("model", metadata["weights"]))
        save_file(state | {"calibration.doubt": torch.zeros(181)}, "model/weights.safetensors")
        metadata = {key: metadata[key] for key in metadata if not key.startswith("weights")}
        Path("model/model.json").write_text(json.dumps(metadata))
    unlearned = [
        file for colour in NEW_CLASSES for file in image_directory.glob(f"test/{colour}/*")
    ]
    assert cl_prompts.load("model").probabilities(unlearned).max() < 0.8
    assert compute_accuracy(image_directory, OLD_CLASSES) == 1
