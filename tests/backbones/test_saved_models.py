"""Training, saving, loading and exporting on the rotary and transformers backbones."""

from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError
from cl_prompts.api.export.graph import ServingModule, draw_pixels
from tests.backbones.builders import TIMM_VARIANTS, save_timm_variant, save_transformers_variant


def learn_model(variant, image_directory, strategy, **settings):
    save = save_timm_variant if variant in TIMM_VARIANTS else save_transformers_variant
    save(Path("vit"), variant)
    settings |= {"backbone": "vit", "epochs": 1, "precision": "fp32", "device": "cpu"}
    cl_prompts.learn("model", image_directory / "train", strategy=strategy, head="lda", **settings)
    classifier = cl_prompts.load("model", device="cpu")
    assert len(classifier.predict(sorted(image_directory.glob("test/*/*"))[:2])) == 2
    return classifier


@torch.no_grad()
def compute_expected(classifier):
    """Return the pixels of one image and their probabilities."""
    pixels = draw_pixels(classifier.model, 1)
    return pixels, ServingModule(classifier.model)(pixels)[0]


@pytest.mark.parametrize(
    ("variant", "strategy"),
    [
        ("eva02", "coda-lora"),
        ("eva02 unfused", "coda-lora"),
        ("dinov3", "finetune"),
        ("dinov3 swiglu", "coda-lora"),
        ("vit", "coda-lora"),
        ("dinov2 swiglu", "coda-lora"),
        ("dinov2 registers", "frozen"),
    ],
)
def test_timm_export_equals_the_saved_model(variant, strategy, image_directory):
    classifier = learn_model(variant, image_directory, strategy, normalize=False)
    classifier.export("exported", format="timm")
    vit = timm.create_model("local-dir:exported", pretrained=True).eval()
    pixels, expected = compute_expected(classifier)
    actual = vit(pixels.permute(0, 3, 1, 2) / 255).softmax(dim=1)
    assert_close(actual, expected, rtol=0, atol=2e-3)


def test_timm_export_refuses_a_key_bias_that_eva_lacks(image_directory):
    classifier = learn_model("eva02", image_directory, "finetune")
    with pytest.raises(UserError, match=r"key bias.*onnx or pt2"):
        classifier.export("exported", format="timm")
    assert not Path("exported").exists()


@pytest.mark.parametrize(
    ("variant", "strategy", "settings"),
    [
        ("eva02", "vpt-shallow", {"train_scale": 0.5}),
        ("dinov3 swiglu", "coda", {"prompt_blocks": [0, 1], "query_scale": 0.5}),
        ("dinov2", "coda-lora", {}),
    ],
)
def test_pt2_and_onnx_exports_equal_the_saved_model(variant, strategy, settings, image_directory):
    import onnxruntime

    classifier = learn_model(variant, image_directory, strategy, **settings)
    pixels, expected = compute_expected(classifier)
    program = torch.export.load(classifier.export("model.pt2"))
    assert_close(program.module()(pixels)[0], expected, rtol=0, atol=2e-3)
    session = onnxruntime.InferenceSession(classifier.export("model.onnx"))
    actual = torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])
    assert_close(actual, expected, rtol=0, atol=2e-3)
