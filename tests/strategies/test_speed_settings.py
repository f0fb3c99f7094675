"""The settings that reduce a run's time or memory, and the results that they must preserve."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError, laws, recipes
from cl_prompts.backbones import load_backbone
from cl_prompts.backbones.kernels import onednn
from cl_prompts.backbones.loading import load_library_model
from cl_prompts.data.images import read_image
from cl_prompts.data.loading.cache import DeviceImageCache
from cl_prompts.laws.isolation import assert_identical, copy_state_dict
from cl_prompts.runner.update import resolve_update_settings
from cl_prompts.utils import devices
from tests.builders import build_small_strategy, draw_images, get_small_settings, save_backbone
from tests.cli.test_commands import invoke_cli


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_reduced_resolution_matches_timm_at_that_size(pool):
    name = save_backbone(Path("vit"), global_pool=pool)
    tower = load_backbone(name, device="cpu", precision="fp32")
    model = load_library_model(name).eval()
    model.set_input_size(img_size=(8, 8))
    small = F.interpolate(draw_images(3), 8, mode="bilinear", antialias=True)
    assert_close(tower(tower.embed_images(draw_images(3), 0.5)), model(small), atol=1e-5, rtol=1e-4)
    with pytest.raises(UserError, match=r"must be \[batch, 3, 16, 16\]"):
        tower.embed_images(small)


def test_train_scale_applies_only_to_early_steps(backbone, stream):
    strategy, passes = build_small_strategy("coda", backbone, train_scale=0.5, epochs=5), []
    strategy.model.tower.register_forward_hook(
        lambda _, inputs, __: passes.append((torch.is_grad_enabled(), inputs[0].residual.shape[1]))
    )
    strategy.train(stream.train_stream[0])
    assert [tokens for has_gradients, tokens in passes if has_gradients] == [5] * 12 + [17] * 3
    assert {tokens for _, tokens in passes[2 * 12 :]} == {17}  # with the head's statistics


def test_fast_is_recorded_and_query_scale_is_saved(backbone, image_directory):
    paths = f"--data {image_directory} --backbone {backbone} --out run"
    command = f"run coda --fast --scenario folder {paths}"
    assert "query_scale=0.43" in invoke_cli(command).stdout
    cl_prompts.learn("run/model", image_directory / "test")
    model = cl_prompts.load("run/model").module
    assert model.encode(draw_images(2))[1].equal(
        model.tower(model.tower.embed_images(draw_images(2), 0.5))
    )
    overridden = recipes.resolve_settings("coda", "folder", {"fast": True, "query_scale": 0.9})
    assert overridden.query_scale == 0.9
    assert not recipes.resolve_settings("coda", "folder", {}).approximations


def test_fast_warns_if_the_method_has_no_approximation(backbone, image_directory, caplog):
    results = cl_prompts.run(
        "finetune", "folder", data=image_directory, fast=True, **get_small_settings(backbone)
    )
    assert "changes nothing" in caplog.text and "approximations" not in results
    with pytest.raises(UserError, match="other than add"):
        build_small_strategy("vpt-deep", backbone, prompt_location="add", train_scale=0.5)


@pytest.mark.parametrize("name", ["coda", "finetune"])
def test_activation_bytes_bounds_the_saved_tensors(name):
    backbone = save_backbone(Path("vit"), embed_dim=128, num_heads=2, img_size=32, depth=12)
    model = build_small_strategy(name, backbone).model
    model.start_task([0, 1])

    def measure_saved_bytes(image_count):
        sizes = {}

        def record_size(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            model(torch.rand(image_count, 3, 32, 32))
        return sum(sizes.values())

    assert (
        0.6
        < (measure_saved_bytes(4) - measure_saved_bytes(2)) / 2 / model.tower.activation_bytes
        <= 1
    )


def test_auto_device_selects_mps_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda _, device: SimpleNamespace(device=device, item=int))
    assert devices.choose_device().type == "mps"


def test_text_head_trains_identically_with_the_reused_class_mask(clip, stream):
    class LabelCopyPlugin(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            strategy.mbatch[1] = strategy.mbatch[1].clone()

    states = []
    for plugins in ([], [LabelCopyPlugin()]):
        strategy = build_small_strategy("maple", clip, plugins, prompt_depth=2)
        strategy.train_cache = DeviceImageCache(10**6)
        strategy.train(stream.train_stream)
        states.append(copy_state_dict(strategy.model))
    assert_identical(*states)


def test_invariants_hold_with_fast_and_train_scale(backbone):
    laws.check("coda", *laws.LAWS[2:], backbone=backbone, fast=True, train_scale=0.75)


def test_invariants_hold_with_int8_evaluation(backbone):
    laws.check("coda-lora", *laws.LAWS[2:], backbone=backbone, fast=True)


@pytest.mark.skipif(not onednn._has_kernels(torch.float32), reason="needs x86")
def test_fast_model_predicts_in_int8_and_exports_in_fp32(backbone, image_directory):
    settings = get_small_settings(backbone, fast=True)
    cl_prompts.run("frozen", "folder", data=image_directory, out="run", **settings)
    classifier = cl_prompts.load("run/model")
    files = sorted(image_directory.glob("test/*/0.png"))
    exact = classifier.module(torch.stack([classifier.transform(read_image(f)) for f in files]))
    error = (classifier.logits(files) - exact).norm() / exact.norm()
    assert 1e-5 < error < 0.2
    assert classifier.export("model.pt2").is_file()  # which verifies the probabilities


def test_stored_fast_model_gains_no_approximation_in_an_update():
    stored = recipes.resolve_settings("frozen", "folder", {"fast": True}).model_dump()
    del stored["int8_evaluation"]
    assert not resolve_update_settings(stored, {}).int8_evaluation
