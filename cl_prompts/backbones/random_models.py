"""Small ViT and CLIP backbones with random weights, for tests that download nothing."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from cl_prompts.backbones.hub import CLIP_WEIGHT_FILES, CONFIG, WEIGHT_FILES
from cl_prompts.settings.backbone_defaults import CLIP_CONFIG, LOCAL

SMALL_VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "num_heads": 4}


def save_random_vit(
    directory: Path, architecture: str = "vit_tiny_patch16_224", seed: int = 0, **arguments: Any
) -> str:
    """Write `architecture` with `arguments` to `directory` for timm, and return its name."""
    arguments = SMALL_VIT | arguments
    model: Any = timm.create_model(architecture, **arguments)
    _save_random_weights(model, seed, directory / WEIGHT_FILES[0])
    head = {"num_classes": model.num_classes, "classifier": model.pretrained_cfg["classifier"]}
    pretrained = head | {"mean": [0.4] * 3, "std": [0.2] * 3}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": pretrained}
    (directory / CONFIG).write_text(json.dumps(config))
    return f"{LOCAL}{directory}"


def save_random_clip(directory: Path, seed: int = 0, depth: int = 12) -> str:
    """Write a CLIP of `depth` blocks and three distinct widths to `directory`; return its name."""
    import open_clip

    vision = {"image_size": 16, "patch_size": 4, "width": 32, "head_width": 8, "layers": depth}
    text = {"width": 8, "heads": 2, "layers": depth, "context_length": 32}
    config = {"embed_dim": 48, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    _save_random_weights(open_clip.CLIP(**config), seed, directory / CLIP_WEIGHT_FILES[0])
    (directory / CLIP_CONFIG).write_text(json.dumps({"model_cfg": config}))
    return f"{LOCAL}{directory}"


@torch.no_grad()
def randomize_parameters(model: torch.nn.Module, seed: int) -> None:
    """Draw every parameter of `model` from `seed`, so that no two layers are equal."""
    generator = np.random.RandomState(seed)  # this stream is the same in every NumPy version
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.as_tensor(generator.standard_normal(parameter.shape))
        if parameter.dim() > 1:
            parameter.copy_(noise * parameter[0].numel() ** -0.5)
        else:
            parameter.copy_(0.1 * noise + (0 if name.endswith("bias") else 1))


def _save_random_weights(model: torch.nn.Module, seed: int, path: Path) -> None:
    randomize_parameters(model, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), path)
