"""Loading of a pretrained tower by backbone name."""

from pathlib import Path
from typing import Any

import timm
import torch

from cl_prompts.backbones.clip_loading import get_clip_configs, load_clip, load_library_clip
from cl_prompts.backbones.hub import CONFIG, WEIGHT_FILES, fetch_file, find_cached_file
from cl_prompts.backbones.names import resolve_backbone
from cl_prompts.backbones.pixels import validate_image_size
from cl_prompts.backbones.pretrained import SkipRandomInitialization, build_pretrained_model
from cl_prompts.backbones.timm_vit import convert_timm_model, validate_plain_vit
from cl_prompts.backbones.tower import BackboneSpec, Tower
from cl_prompts.backbones.transformers_vit import fetch_checkpoint, load_checkpoint
from cl_prompts.settings.backbone_defaults import LOCAL, get_local_path
from cl_prompts.settings.types import Normalization
from cl_prompts.utils import devices
from cl_prompts.utils.console import print_status
from cl_prompts.utils.io import compute_sha256


def validate_backbone(name: str) -> None:
    """Raise `UserError` if the backbone `name` is unknown or unsupported. Downloads nothing.

    A Hub ID passes, as only its files show what it is.
    """
    source = resolve_backbone(name)
    if source.library == "open_clip":
        get_clip_configs(source.name)
    elif source.is_local:
        validate_plain_vit(load_library_model(source.name), source.name)
    elif source.library == "timm":
        validate_plain_vit(_build_meta_model(source.name), source.name)


def is_local_backbone(name: str) -> bool:
    """Return whether the backbone `name` is a directory, with or without `local-dir:`."""
    return name.startswith(LOCAL) or (
        get_local_path(name).is_dir() and resolve_backbone(name).is_local
    )


def load_backbone(
    name: str,
    *,
    device: str | torch.device = "auto",
    precision: str = "auto",
    image_size: int | None = None,
    normalize: Normalization = False,
    download: bool = True,
) -> Tower:
    """Load a pretrained ViT, frozen and cast once to its working precision.

    Args:
        name: A timm name, preferably with its weights tag; open_clip's ARCHITECTURE/TAG; the Hub
            ID of a ViT or DINOv2 in transformers' format; or a directory in one of these formats.
        image_size: Side of the square input, by default the pretraining resolution.
        normalize: Apply the pretraining mean and std to the pixels, or ImageNet's if "imagenet".
        download: Whether weights that are not in the Hugging Face cache may be fetched.
    """
    source = resolve_backbone(name)
    if source.is_alias:
        print_status(f"The backbone {name} is {source.library}'s {source.name}.")
    device = devices.choose_device(device)
    devices.reuse_freed_memory(device)
    dtype = devices.DTYPES[devices.choose_precision(precision, device)]
    if source.library == "open_clip":
        return load_clip(source.name, image_size, normalize, download).to(device, dtype)
    if source.library == "transformers":
        checkpoint = fetch_checkpoint(source.name, download)
        model, weights = load_checkpoint(checkpoint, image_size), checkpoint.weights
    else:
        weights = _fetch_timm_weights(source.name, download)
        model = load_library_model(source.name, weights)
        validate_plain_vit(model, source.name)
        if image_size is not None and (image_size, image_size) != model.patch_embed.img_size:
            validate_image_size(image_size, max(model.patch_embed.patch_size), source.name)
            model.set_input_size(img_size=(image_size, image_size))
    size = model.patch_embed.img_size[0]
    spec = BackboneSpec(source.name, compute_sha256(weights), size, normalize)
    with SkipRandomInitialization():
        tower = convert_timm_model(model, spec)
    return tower.to(device, dtype)


def load_library_model(name: str, weights: Path | None = None) -> Any:
    """Return the backbone `name` as open_clip's model, or as a headless timm model.

    `weights` is the file of a timm backbone, if it has been fetched already.
    """
    source = resolve_backbone(name)
    if source.library == "open_clip":
        return load_library_clip(source.name)
    if source.library == "transformers":
        return load_checkpoint(fetch_checkpoint(source.name, download=True))
    weights = weights or _fetch_timm_weights(source.name, True)
    # In a directory, timm itself selects the same file.
    overlay = None if source.is_local else {"file": str(weights), "custom_load": False}
    options: dict[str, Any] = {"pretrained_cfg_overlay": overlay, "num_classes": 0}
    return build_pretrained_model(
        lambda: timm.create_model(source.name, pretrained=True, **options), source.name, weights
    )


def _build_meta_model(name: str) -> torch.nn.Module:
    """Build the architecture `name` on the meta device, without allocating weights."""
    try:
        with torch.device("meta"), SkipRandomInitialization():
            return timm.create_model(name)
    except (NotImplementedError, RuntimeError):  # some families compute in their constructors
        return timm.create_model(name)


def _fetch_timm_weights(name: str, download: bool) -> Path:
    if name.startswith(LOCAL):
        fetch_file(name, None, download, [CONFIG])
        return fetch_file(name, None, download, WEIGHT_FILES)
    config: Any = timm.get_pretrained_cfg(name)
    repository = config.hf_hub_id
    if not (repository and find_cached_file(repository, WEIGHT_FILES[0])):
        validate_backbone(name)  # before a download
    return fetch_file(name, repository, download, WEIGHT_FILES)
