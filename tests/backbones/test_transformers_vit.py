import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from cl_prompts import UserError
from cl_prompts.backbones import load_backbone
from tests.backbones.builders import TRANSFORMERS_VARIANTS, save_transformers_variant
from tests.builders import draw_images


def compute_features(name, pixels, **options):
    tower = load_backbone(name, device="cpu", precision="fp32", **options)
    return tower(tower.embed_images(pixels))


def update_json(path, **values):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@pytest.mark.parametrize("variant", TRANSFORMERS_VARIANTS)
def test_features_match_transformers_at_any_image_size(variant):
    model = save_transformers_variant("hf", variant)
    options = {"interpolate_pos_encoding": True} if variant.startswith("vit") else {}
    for size in (16, 8, 24):
        pixels = torch.rand(2, 3, size, size)
        expected = model(pixels, **options).last_hidden_state[:, 0]
        assert_close(compute_features("hf", pixels, image_size=size), expected)


def test_preprocessor_config_gives_the_default_size_and_normalization():
    model, pixels = save_transformers_variant("hf", "dinov2"), torch.rand(2, 3, 12, 12)
    mean, std = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
    crop = {"do_center_crop": True, "crop_size": {"height": 12, "width": 12}}
    update_json("hf/preprocessor_config.json", image_mean=mean, image_std=std, **crop)
    normalized = (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    assert_close(compute_features("hf", pixels, normalize=True), model(normalized).pooler_output)
    update_json("hf/preprocessor_config.json", do_normalize=False)
    assert_close(compute_features("hf", pixels, normalize=True), model(pixels).pooler_output)
    with pytest.raises(UserError, match="image_size=18 must be a multiple of 4"):
        load_backbone("hf", image_size=18)


def test_hub_id_is_read_from_the_cache_with_bin_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"downloads are off.*huggingface\.co/owner/vit"):
        load_backbone("owner/vit", download=False)
    model, snapshot = save_transformers_variant("hf", "vit"), Path("models--owner--vit/snapshots/a")
    snapshot.mkdir(parents=True)
    Path("models--owner--vit/refs").mkdir()
    Path("models--owner--vit/refs/main").write_text("a")
    shutil.copy("hf/config.json", snapshot)
    update_json(snapshot / "preprocessor_config.json")
    torch.save(load_file("hf/model.safetensors"), snapshot / "pytorch_model.bin")
    features = compute_features("owner/vit", draw_images(2), normalize=True, download=False)
    assert_close(features, model(2 * draw_images(2) - 1).last_hidden_state[:, 0])
    assert load_backbone("owner/vit", download=False).origin.name == "owner/vit"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "swin"}, "cannot be prompted.*model_type='swin'.*'vit', 'dinov2'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"num_channels": 1}, "num_channels=1"),
        ({"num_hidden_layers": 2}, "Cannot load the backbone.*Unexpected key"),
        ({"num_attention_heads": 5}, "Cannot load the backbone"),
    ],
)
def test_unsupported_or_mismatched_config_is_rejected(values, message):
    save_transformers_variant("hf", "vit")
    update_json("hf/config.json", **values)
    with pytest.raises(UserError, match=message):
        load_backbone("hf")


def test_missing_weight_is_rejected():
    save_transformers_variant("hf", "vit")
    state = load_file("hf/model.safetensors")
    del state["layernorm.bias"]
    save_file(state, "hf/model.safetensors")
    with pytest.raises(UserError, match=r"Missing key.*norm\.bias"):
        load_backbone("hf")
