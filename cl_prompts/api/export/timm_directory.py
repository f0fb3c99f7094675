"""The timm export: a plain ViT with merged weights and a linear classifier."""

import math
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.api.export import graph
from cl_prompts.backbones import ClipTower, NormReset, WeightUpdate, timm_export
from cl_prompts.backbones.block import Block
from cl_prompts.backbones.insertions import Insertions, list_insertions
from cl_prompts.heads import UNKNOWN_LOGIT
from cl_prompts.model import PromptedClassifier
from cl_prompts.utils.errors import UserError

_PROBE_SCALE = 2.0**20  # so large that subtracting the bias loses no precision
_MODEL_CARD = """\
---
library_name: timm
pipeline_tag: image-classification
tags: [image-classification, timm]
---
# Image classifier

A `{architecture}` with {class_count} classes, exported by clprompts. `label_names` in `config.json`
has their names, and the softmax of the logits is calibrated. The backbone's licence applies.
"""


@torch.no_grad()
def write_timm(directory: Path, model: PromptedClassifier, metadata: dict[str, Any]) -> None:
    """Write `model` and `metadata` to the new `directory`, for timm's `local-dir:` and the Hub."""
    if isinstance(model.tower, ClipTower):
        raise _build_refusal("its backbone is open_clip's")
    insertions = model.prompts(torch.zeros(1, model.tower.width if model.has_query else 0))
    blocks, (weight, bias) = _merge_blocks(model, insertions), _extract_affine_head(model)
    temperature = metadata["temperature"]
    vit = timm_export.build_timm_model(
        model.tower, blocks, weight / temperature, bias / temperature
    )
    if any(isinstance(each, NormReset) for each in list_insertions(insertions, len(blocks) - 1)):
        timm_export.reset_final_norm(vit)
    mean, std = timm_export.get_normalization(model.tower)
    images = graph.draw_pixels(model, 3) / 255
    normalized = ((images - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    graph.verify_probabilities(model, vit(normalized).softmax(dim=1))

    size, resize_size = metadata["image_size"], metadata["resize_size"]
    crop_fraction = size / resize_size
    if math.floor(size / crop_fraction) != resize_size:  # timm rounds this quotient down
        crop_fraction = size / (resize_size + 0.01)
    data_config = {
        "input_size": (3, size, size),
        "interpolation": metadata["interpolation"],
        "crop_pct": crop_fraction,
        "crop_mode": "squash" if metadata["squash"] else "center",
        "mean": mean,
        "std": std,
    }
    timm_export.save_timm_model(vit, directory, model.class_names, data_config)
    facts = {"architecture": vit.pretrained_cfg["architecture"], "class_count": len(weight)}
    (directory / "README.md").write_text(_MODEL_CARD.format(**facts), encoding="utf-8")


def _merge_blocks(model: PromptedClassifier, insertions: Insertions) -> list[Block]:
    blocks = cast(list[Block], list(model.tower.blocks))
    for index in range(len(blocks)):
        for insertion in list_insertions(insertions, index):
            if isinstance(insertion, WeightUpdate):
                blocks[index] = blocks[index].merge_update(insertion)
            elif not isinstance(insertion, NormReset):
                raise _build_refusal("its prompts or adapters do not merge into the weights")
    return blocks


def _extract_affine_head(model: PromptedClassifier) -> tuple[Tensor, Tensor]:
    """Return the weight [classes, width] and bias [classes] of any head that is affine."""
    head, width = model.head, model.tower.width
    if head.feature_width != width:
        raise _build_refusal(f"its head, {type(head).__name__}, reads more than the features")
    bias = head(torch.zeros(1, width))[0]
    weight = ((head(_PROBE_SCALE * torch.eye(width)) - bias) / _PROBE_SCALE).T
    features = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
    expected, actual = head(features), F.linear(features, weight, bias)
    tolerance = 1e-4 * float(expected[expected > UNKNOWN_LOGIT].abs().max())
    if not torch.allclose(actual, expected, atol=tolerance):
        reason = f"its head, {type(head).__name__}, is not one linear layer"
        if head.build_linear_approximation() is not head:
            reason += " (--linear-head approximates it by one, which changes some labels)"
        raise _build_refusal(reason)
    test_only_count = len(model.class_names) - len(bias)
    return (
        F.pad(weight, (0, 0, 0, test_only_count)),
        F.pad(bias, (0, test_only_count), value=UNKNOWN_LOGIT),
    )


def _build_refusal(reason: str) -> UserError:
    return UserError(f"This model is not a plain timm ViT: {reason}. Export it as onnx or pt2.")
