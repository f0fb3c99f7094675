"""Small backbones with random weights, of the families that only these tests use."""

import transformers

from cl_prompts.backbones.random_models import randomize_parameters, save_random_vit
from tests.builders import SIZE, WIDTH

TIMM_VARIANTS = {
    "eva02": {"architecture": "eva02_tiny_patch14_224"},
    "eva02 unfused": {"architecture": "eva02_base_patch14_224", "scale_attn_inner": True},
    "eva without rotation": {"architecture": "eva_giant_patch14_224"},
    "dinov3": {"architecture": "vit_small_patch16_dinov3"},
    "dinov3 swiglu": {"architecture": "vit_small_plus_patch16_dinov3_qkvb", "global_pool": "token"},
    "sapiens2": {"architecture": "vit_base_patch16_sapiens2", "num_kv_heads": 4},
    "perception encoder": {"architecture": "vit_pe_core_tiny_patch16_384", "qk_norm": True},
}

# The prefix of the config class, the model class and the config's values.
TRANSFORMERS_VARIANTS = {
    "vit": ("ViT", "ViTModel", {"intermediate_size": 47}),
    "vit classifier": (
        "ViT",
        "ViTForImageClassification",
        {"intermediate_size": 64, "qkv_bias": False, "hidden_act": "gelu_new"},
    ),
    "dinov2": ("Dinov2", "Dinov2Model", {"layer_norm_eps": 0.01}),
    "dinov2 swiglu": ("Dinov2", "Dinov2ForImageClassification", {"use_swiglu_ffn": True}),
    "dinov2 registers": ("Dinov2WithRegisters", "Dinov2WithRegistersModel", {}),
}


def save_timm_variant(directory, variant):
    return save_random_vit(directory, depth=3, **TIMM_VARIANTS[variant])


def save_transformers_variant(directory, variant):
    """Write `variant` to `directory`, and return its model without any classifier."""
    prefix, model_class, values = TRANSFORMERS_VARIANTS[variant]
    sizes = {"image_size": SIZE, "patch_size": 4, "hidden_size": WIDTH}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4}
    config = getattr(transformers, f"{prefix}Config")(**sizes, **values)
    model = getattr(transformers, model_class)(config).eval()
    randomize_parameters(model, seed=0)
    model.save_pretrained(directory)
    return model.base_model
