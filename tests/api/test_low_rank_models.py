"""Stored models of the published low-rank methods, through `learn`, export and test-time tuning."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import cl_prompts
from tests.builders import draw_images, save_backbone


def count_flops(module, images):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        module(images)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("inflora", {"threshold_tasks": 1}), ("sd-lora", {}), ("e2-lora", {})],
)
def test_model_learns_exports_merged_and_tunes(strategy, settings, tmp_path, write_update):
    backbone = save_backbone(tmp_path / "vit", depth=2)
    settings = settings | {"backbone": backbone, "precision": "fp32", "epochs": 4}
    first = write_update(red=3, blue=3)
    assert cl_prompts.learn("model", first, strategy=strategy, **settings)["adapted"]
    assert cl_prompts.learn("model", write_update(green=1, white=1))["adapted"]
    classifier, images = cl_prompts.load("model"), draw_images(3)
    module = classifier.module
    dynamic_shapes = [{0: torch.export.Dim("batch", max=1024)}]
    exported = torch.export.export(
        module, (images[:2],), dynamic_shapes=dynamic_shapes, strict=False
    ).module()
    assert_close(exported(images), module(images))
    tower = module.tower
    plain_count = count_flops(lambda x: module.head(tower(tower.embed_tokens(x))), images)
    assert count_flops(exported, images) == plain_count

    files = sorted(first.glob("*/0.png"))
    expected = classifier.logits(files)
    temperature = classifier.model.calibration.temperature  # which tuned logits are divided by
    untuned, tuned = (
        temperature * classifier.with_test_time("tpt", views=4, tuning_lr=rate).logits(files)
        for rate in (1e-12, 0.1)
    )
    assert_close(untuned.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=1e-3)
    assert (tuned - untuned).abs().max() > 1e-3
    assert_close(classifier.logits(files), expected, atol=0, rtol=0)
