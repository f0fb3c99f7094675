"""The inverse of `convert_timm_model`: a tower as a timm model on disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
from timm.models import get_model_args
from timm.models._hub import save_for_hf
from torch import Tensor

from cl_prompts.backbones.block import Block
from cl_prompts.backbones.timm_blocks import get_timm_state
from cl_prompts.backbones.tower import Tower


def build_timm_model(tower: Tower, blocks: Sequence[Block], weight: Tensor, bias: Tensor) -> Any:
    """Return `tower` as a timm model, with `blocks` and the classifier's `weight` and `bias`."""
    original: Any = tower.readout.model
    arguments: dict[str, Any] = get_model_args(original) | {"num_classes": len(weight)}
    model = timm.create_model(original.pretrained_cfg["architecture"], **arguments)
    state = original.state_dict() | {"head.weight": weight, "head.bias": bias}
    for index, block in enumerate(blocks):
        block_state = get_timm_state(block, model.get_submodule(f"blocks.{index}"))
        state |= {f"blocks.{index}.{key}": tensor for key, tensor in block_state.items()}
    model.load_state_dict(state)
    return model.eval()


def reset_final_norm(model: Any) -> None:
    """Give the norm on the output tokens of the timm `model`, if any, gain 1 and bias 0."""
    for name, parameter in model.norm.named_parameters():
        parameter.data.fill_(name == "weight")


def get_normalization(tower: Tower) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation by which the timm `tower` normalizes each channel."""
    buffers = dict(tower.embed.get_submodule("0").named_buffers())
    if not buffers:
        return [0.0] * 3, [1.0] * 3
    return buffers["mean"].flatten().tolist(), buffers["deviation"].flatten().tolist()


def save_timm_model(
    model: Any, directory: Path, class_names: Sequence[str], data_config: Mapping[str, Any]
) -> None:
    """Write `model` to `directory` as safetensors, with its `class_names` and `data_config`."""
    # The rest describes the architecture's default weights, such as their tag and licence.
    kept_keys = "architecture", "input_size", "first_conv", "classifier", "fixed_input_size"
    model.pretrained_cfg = {k: v for k, v in model.pretrained_cfg.items() if k in kept_keys}
    save_for_hf(
        model,
        str(directory),
        model_config={"label_names": list(class_names)},
        safe_serialization=True,
        data_config=dict(data_config),
    )
