"""ViT and DINOv2 checkpoints in transformers' format, read into timm's `VisionTransformer`.

Only their JSON and tensors are read, so neither transformers nor a repository's code is imported.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import timm
import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import resample_abs_pos_embed
from timm.models import load_state_dict
from torch import Tensor, nn

from cl_prompts.backbones.hub import CONFIG, WEIGHT_FILES, fetch_file
from cl_prompts.backbones.pixels import validate_image_size
from cl_prompts.backbones.pretrained import build_pretrained_model
from cl_prompts.settings.backbone_defaults import LOCAL
from cl_prompts.utils.errors import UserError

_PREPROCESSOR_CONFIG = "preprocessor_config.json"
_TIMM_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}

# Applied in order to each key of a checkpoint.
_KEY_REPLACEMENTS = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
}


class _ModelConfig(BaseModel):
    """The keys of config.json that determine the forward pass, with transformers' defaults."""

    model_type: Literal["vit", "dinov2", "dinov2_with_registers"]
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu"] = "gelu"
    layer_norm_eps: PositiveFloat
    image_size: PositiveInt = 224
    patch_size: PositiveInt
    num_channels: Literal[3] = 3
    qkv_bias: bool = True
    intermediate_size: PositiveInt = 3072  # ViT only
    mlp_ratio: PositiveFloat = 4  # DINOv2 only, as are the following
    use_swiglu_ffn: bool = False
    num_register_tokens: Annotated[int, Field(ge=0)] = 4


class _Square(BaseModel):
    height: PositiveInt


class _PreprocessorConfig(BaseModel):
    do_normalize: bool = True
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    do_center_crop: bool | None = None
    crop_size: _Square | PositiveInt | None = None


class Checkpoint(NamedTuple):
    """The parsed configs and the weights file of the backbone `name`."""

    name: str
    config: _ModelConfig
    preprocessor: _PreprocessorConfig
    weights: Path


def fetch_checkpoint(name: str, download: bool) -> Checkpoint:
    """Return the checkpoint of a Hub ID or directory. It is validated before the weights' fetch."""
    config_path = fetch_file(name, name, download, [CONFIG])
    config = _parse_config(_ModelConfig, config_path, name)
    if name.startswith(LOCAL) and not config_path.with_name(_PREPROCESSOR_CONFIG).exists():
        preprocessor = _PreprocessorConfig()  # a model's `save_pretrained` does not write it
    else:
        path = fetch_file(name, name, download, [_PREPROCESSOR_CONFIG])
        preprocessor = _parse_config(_PreprocessorConfig, path, name)
    return Checkpoint(name, config, preprocessor, fetch_file(name, name, download, WEIGHT_FILES))


def load_checkpoint(checkpoint: Checkpoint, image_size: int | None = None) -> Any:
    """Return `checkpoint` as a headless timm model, by default at its preprocessor's crop size."""
    name, config, preprocessor, weights = checkpoint
    crop = preprocessor.do_center_crop and preprocessor.crop_size
    default_size = crop.height if isinstance(crop, _Square) else crop or config.image_size
    size = image_size or default_size
    if size != default_size:
        validate_image_size(size, config.patch_size, name)

    def build_model() -> nn.Module:
        model = _create_model(config, size)
        model.load_state_dict(_convert_state(load_state_dict(str(weights)), config, size))
        return model

    model = build_pretrained_model(build_model, name, weights)
    is_vit = config.model_type == "vit"
    mean = preprocessor.image_mean or ((0.5,) * 3 if is_vit else IMAGENET_DEFAULT_MEAN)
    std = preprocessor.image_std or ((0.5,) * 3 if is_vit else IMAGENET_DEFAULT_STD)
    if not preprocessor.do_normalize:
        mean, std = (0.0,) * 3, (1.0,) * 3
    model.pretrained_cfg |= {"mean": mean, "std": std}
    return model


def _parse_config[Schema: BaseModel](schema: type[Schema], path: Path, name: str) -> Schema:
    try:
        values = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot load the backbone {name}: {path} is not a JSON object.") from error
    is_vit = values.get("model_type") == "vit"
    defaults = {"layer_norm_eps": 1e-12 if is_vit else 1e-6}
    defaults["patch_size"] = 14 if values.get("model_type") == "dinov2" else 16
    try:
        return schema.model_validate(defaults | values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        raise UserError(
            f"The backbone {name!r} cannot be prompted: its {path.name} has "
            f"{key}={values.get(key)!r}. {fault['msg']}."
        ) from None


def _create_model(config: _ModelConfig, image_size: int) -> nn.Module:
    architecture, hidden_width = "vit_base_patch16_224", config.intermediate_size
    activation = _TIMM_ACTIVATIONS.get(config.hidden_act, config.hidden_act)
    if config.model_type != "vit":
        architecture = "vit_base_patch14_dinov2"
        hidden_width = int(config.hidden_size * config.mlp_ratio)
        if config.use_swiglu_ffn:
            architecture, activation = "vit_giant_patch14_dinov2", "silu"
            hidden_width = 2 * ((int(hidden_width * 2 / 3) + 7) // 8 * 8)  # the gate and the value
    has_registers = config.model_type == "dinov2_with_registers"
    model = timm.create_model(
        architecture,
        num_classes=0,
        img_size=image_size,
        patch_size=config.patch_size,
        embed_dim=config.hidden_size,
        depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        mlp_ratio=(hidden_width + 0.5) / config.hidden_size,  # timm rounds the product down
        act_layer=activation,
        qkv_bias=config.qkv_bias,
        reg_tokens=config.num_register_tokens if has_registers else 0,
        no_embed_class=has_registers,
    )
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = config.layer_norm_eps
    return model


def _convert_state(
    source: dict[str, Tensor], config: _ModelConfig, image_size: int
) -> dict[str, Tensor]:
    """Return `source` with timm's keys, and without a classifier, pooler or mask token."""
    state = {}
    for key, tensor in source.items():
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        if not key.startswith(("classifier.", "pooler.", "decoder.", "embeddings.mask_token")):
            state[key] = tensor
    for key in [key for key in state if ".attn.query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    has_registers = config.model_type == "dinov2_with_registers"
    grid_size = [image_size // config.patch_size] * 2
    positions = state["pos_embed"].float()
    # transformers antialiases only this variant's positions, and timm every model's.
    positions = resample_abs_pos_embed(positions, grid_size, antialias=has_registers)
    if has_registers:  # registers have no position, so timm adds none to the class token either
        state["cls_token"], positions = state["cls_token"] + positions[:, :1], positions[:, 1:]
    return state | {"pos_embed": positions}
