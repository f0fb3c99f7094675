import shutil
from datetime import date
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from cl_prompts import UserError
from cl_prompts.backbones import hub, load_backbone, validate_backbone
from tests.builders import draw_images, save_backbone


@pytest.mark.parametrize(
    "name",
    [
        "vit_base_patch16_224.augreg_in21k_ft_in1k",
        "vit_large_patch14_clip_224.openai",
        "vit_small_patch14_reg4_dinov2.lvd142m",
        "deit3_small_patch16_224",
        "eva02_tiny_patch14_224.mim_in22k",
        "vit_small_patch16_dinov3.lvd1689m",
    ],
)
def test_pretrained_vit_is_accepted_and_misspelling_gets_a_suggestion(name):
    validate_backbone(name)
    with pytest.raises(UserError, match=f"Did you mean {name}"):
        validate_backbone(name[:-1])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("resnet18", "it is a ResNet"),
        ("swin_tiny_patch4_window7_224", "it is a SwinTransformer"),
        ("eva02_enormous_patch14_clip_224", "its blocks are EvaBlockPostNorm"),
        ("vit_small_patch16_rope_mixed_224", "its rotary embedding is RotaryEmbeddingMixed"),
        ("vit_base_patch16_rpn_224", "its blocks are ResPostBlock"),
    ],
)
def test_unsupported_backbone_is_rejected_with_the_reason(name, reason):
    with pytest.raises(UserError, match=f"cannot be prompted: {reason}.*Use a plain ViT"):
        load_backbone(name)


def test_missing_weights_error_names_the_url_when_downloads_are_off(monkeypatch):
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *args: None)
    with pytest.raises(UserError, match=r"huggingface\.co/timm/vit_tiny_patch16_224\.augreg"):
        load_backbone("vit_tiny_patch16_224.augreg_in21k", download=False)


@pytest.mark.parametrize(
    ("file", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_weights_in_the_hub_cache_are_used(file, save, tmp_path, monkeypatch):
    name = "test_vit.r160_in1k"
    repository = tmp_path / f"models--timm--{name}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc").mkdir(parents=True)
    reference = timm.create_model(name).eval()
    save(reference.state_dict(), repository / "snapshots/abc" / file)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    tower = load_backbone("test_vit", device="cpu", precision="fp32")
    pixels = torch.rand(1, 3, 160, 160)
    torch.testing.assert_close(
        tower(tower.embed_images(pixels)), reference.forward_features(pixels)[:, 0]
    )
    assert tower.origin.name == name


def test_cached_absence_of_safetensors_saves_a_request(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--model"
    for file in ("refs/main", ".no_exist/abc/model.safetensors", "snapshots/abc/pytorch_model.bin"):
        (repository / file).parent.mkdir(parents=True)
        (repository / file).write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *args: pytest.fail("made a request"))
    assert hub.fetch_file("model", "owner/model", True, hub.WEIGHT_FILES) == repository / file


@pytest.mark.parametrize(
    ("fixture", "file", "bin_file"),
    [
        ("backbone", "model.safetensors", "pytorch_model.bin"),
        ("clip", "open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
    ],
)
def test_bin_weights_load_only_if_they_are_plain_tensors(fixture, file, bin_file, request):
    name = request.getfixturevalue(fixture)
    directory = Path(shutil.copytree(name.removeprefix("local-dir:"), "copy"))
    state = load_file(directory / file)
    torch.save(state, directory / bin_file)
    (directory / file).unlink()
    towers = [load_backbone(each, device="cpu") for each in ("copy", name)]
    torch.testing.assert_close(*(tower(tower.embed_images(draw_images(2))) for tower in towers))

    torch.save(state | {"saved_on": date(2024, 1, 1)}, directory / bin_file)
    with pytest.raises(UserError, match="objects other than tensors"):
        load_backbone("copy")
    (directory / bin_file).write_bytes(b"")
    with pytest.raises(UserError, match="Cannot load the backbone"):
        load_backbone("copy")


def test_missing_weight_is_rejected_instead_of_left_random(tmp_path):
    name = save_backbone(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["blocks.3.mlp.fc1.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"blocks\.3\.mlp\.fc1\.weight is missing"):
        load_backbone(name)


def test_loading_draws_no_random_numbers(backbone):
    state = torch.get_rng_state()
    load_backbone(backbone)
    assert torch.equal(torch.get_rng_state(), state)


def test_pretraining_size_need_not_be_a_multiple_of_patch_size(tmp_path):
    name = save_backbone(tmp_path, "vit_so400m_patch14_siglip_384", img_size=19)
    vit, pixels = timm.create_model(name, pretrained=True).eval(), torch.rand(2, 3, 19, 19)
    for image_size in (None, 19):  # a stored model gives its size
        tower = load_backbone(name, device="cpu", precision="fp32", image_size=image_size)
        torch.testing.assert_close(tower(tower.embed_images(pixels)), vit(pixels))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_truncated_file_error_names_the_backbone(tmp_path, file):
    name = save_backbone(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"Cannot load the backbone {name}"):
        load_backbone(name)


def test_image_size_must_be_a_multiple_of_patch_size(backbone):
    with pytest.raises(UserError, match="image_size=18 must be a multiple"):
        load_backbone(backbone, image_size=18)


def test_backbone_hash_depends_on_weights_not_path(backbone, tmp_path):
    shutil.copytree(backbone.removeprefix("local-dir:"), "moved")
    original, moved = load_backbone(backbone).origin, load_backbone("local-dir:moved").origin
    other = load_backbone(save_backbone(tmp_path / "other", seed=1)).origin
    assert original.weights_sha256 == moved.weights_sha256 != other.weights_sha256
    assert moved.name == f"local-dir:{Path('moved').resolve()}"
