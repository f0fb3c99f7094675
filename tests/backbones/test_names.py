import json
import shutil
from pathlib import Path

import open_clip
import pytest

from cl_prompts import UserError, recipes
from cl_prompts.backbones import is_local_backbone, load_backbone, validate_backbone
from cl_prompts.backbones.names import resolve_backbone

VIT = "vit_base_patch16_224.augreg_in21k"


@pytest.mark.parametrize(
    ("name", "library", "expected"),
    [
        (VIT, "timm", VIT),
        (f"timm/{VIT}", "timm", VIT),
        (f"hf-hub:timm/{VIT}", "timm", VIT),
        ("vit_base_patch16_224_in21k", "timm", VIT),
        ("vit_small_patch16_224_dino", "timm", "vit_small_patch16_224.dino"),
        ("vit_base_patch16_224", "timm", "vit_base_patch16_224.augreg2_in21k_ft_in1k"),
        ("ViT-B/16", "open_clip", "ViT-B-16/openai"),
        ("ViT-L/14@336px", "open_clip", "ViT-L-14-336/openai"),
        ("facebook/dinov2-small", "transformers", "facebook/dinov2-small"),
        ("hf_hub:google/vit-base-patch16-224", "transformers", "google/vit-base-patch16-224"),
    ],
)
def test_name_resolves_to_a_canonical_name_that_resolves_to_itself(name, library, expected):
    assert resolve_backbone(name)[:2] == resolve_backbone(expected)[:2] == (library, expected)
    assert not is_local_backbone(name)
    validate_backbone(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"timm/{VIT[:-1]}", f"Did you mean {VIT}"),
        ("vit_base_patch16_224_in21", "Did you mean vit_base_patch16_224_in21k"),
        ("ViT-B16/openai", "Did you mean ViT-B-16/openai"),
        ("./weights/vit", "directory weights/vit does not exist"),
        ("local-dir:missing", "directory missing does not exist"),
        ("model.safetensors", "is a file. Give its directory"),
        ("~no-such-user/vit", "does not exist"),
        (".", "has no config.json"),
        ("", "Unknown pretrained timm backbone"),
    ],
)
def test_bad_name_is_rejected_with_the_reason(name, message):
    Path("model.safetensors").touch()
    with pytest.raises(UserError, match=message):
        validate_backbone(name)


def test_alias_is_reported_with_the_weights_that_it_selects(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="downloads are off"):
        load_backbone("ViT-B/16", download=False)
    assert "ViT-B/16 is open_clip's ViT-B-16/openai" in capsys.readouterr().err


@pytest.mark.parametrize("fixture", ["backbone", "clip"])
@pytest.mark.parametrize("name", ["vit", "weights/openai", "~/a b/vit"])
def test_bare_directory_equals_its_prefixed_name(fixture, name, request, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = request.getfixturevalue(fixture).removeprefix("local-dir:")
    shutil.copytree(source, Path(name).expanduser())
    assert load_backbone(name).origin == load_backbone(f"local-dir:{name}").origin
    assert is_local_backbone(name)


@pytest.mark.parametrize("name", [VIT, "ViT-B-16/openai"])
def test_directory_does_not_shadow_a_library_name(name, backbone):
    shutil.copytree(backbone.removeprefix("local-dir:"), name)
    assert resolve_backbone(name).name == name
    assert is_local_backbone(f"./{name}") and not is_local_backbone(name)


def test_directory_with_several_formats_prefers_timm_to_open_clip_to_transformers(backbone, clip):
    shutil.copytree(clip.removeprefix("local-dir:"), "both")
    shutil.copytree(backbone.removeprefix("local-dir:"), "both", dirs_exist_ok=True)
    assert resolve_backbone("both").library == "timm"
    Path("both/config.json").write_text('{"model_type": "clip"}')
    assert resolve_backbone("both").library == "open_clip"


def resolve_squash(backbone, **settings):
    return recipes.resolve_settings("zero-shot", "folder", settings | {"backbone": backbone}).squash


def test_squash_default_follows_open_clip_for_every_supported_model():
    squashed = []
    for architecture, tag in open_clip.list_pretrained():
        name = f"{architecture}/{tag}"
        try:
            validate_backbone(name)
        except UserError:
            continue
        expected = open_clip.get_pretrained_cfg(architecture, tag)["resize_mode"] == "squash"
        assert resolve_squash(name) == expected, name
        squashed += [name] * expected
    assert "ViT-H-14/dfn5b" in squashed
    assert not resolve_squash("ViT-H-14/dfn5b", squash=False)


def test_squash_default_follows_a_local_open_clip_config(clip):
    path = Path(shutil.copytree(clip.removeprefix("local-dir:"), "copy"), "open_clip_config.json")
    config = json.loads(path.read_text()) | {"preprocess_cfg": {"resize_mode": "squash"}}
    path.write_text(json.dumps(config))
    assert resolve_squash("copy") and resolve_squash("local-dir:copy") and not resolve_squash(clip)
