"""Loading of `transformers` models, which requires the [grounding] extra."""

from typing import Any

import torch
from safetensors import SafetensorError

from cl_prompts.backbones.vlm.base import TokenPredictor
from cl_prompts.backbones.vlm.causal import CausalTokenPredictor
from cl_prompts.backbones.vlm.masked import MaskedTokenPredictor
from cl_prompts.settings.backbone_defaults import LOCAL, get_local_path
from cl_prompts.utils import devices
from cl_prompts.utils.errors import UserError

# Maps a config's model_type to the transformers class name and its wrapper.
_PREDICTORS: dict[str, tuple[str, type[TokenPredictor]]] = {
    "idefics3": ("AutoModelForImageTextToText", CausalTokenPredictor),
    "smolvlm": ("AutoModelForImageTextToText", CausalTokenPredictor),
    "vilt": ("ViltForMaskedLM", MaskedTokenPredictor),
}


def load_token_predictor(
    name: str,
    *,
    device: str | torch.device = "auto",
    precision: str = "auto",
    download: bool = True,
) -> TokenPredictor:
    """Load `name`, a Hugging Face Hub ID or `local-dir:PATH`, onto `device` at `precision`."""
    device = devices.choose_device(device)
    devices.reuse_freed_memory(device)
    dtype = devices.DTYPES[devices.choose_precision(precision, device)]
    if name.startswith(LOCAL):
        name = f"{LOCAL}{get_local_path(name).resolve()}"
    model_type = load_pretrained("AutoConfig", name, download).model_type
    if model_type not in _PREDICTORS:
        raise UserError(f"{name} has model_type={model_type}. Supported: {', '.join(_PREDICTORS)}.")
    library_class, predictor_class = _PREDICTORS[model_type]
    model = load_complete_model(library_class, name, download)
    processor = load_pretrained("AutoProcessor", name, download)
    return predictor_class(name, model, processor, dtype).to(device)


def load_complete_model(library_class: str, name: str, download: bool, **options: Any) -> Any:
    """Load `name` in fp32, and reject missing weights, which transformers would randomize."""
    model, info = load_pretrained(
        library_class, name, download, dtype=torch.float32, output_loading_info=True, **options
    )
    if info["missing_keys"]:
        raise UserError(f"{name} lacks the weights {min(info['missing_keys'])}.")
    return model


def load_pretrained(library_class: str, name: str, download: bool, **options: Any) -> Any:
    """Call `library_class.from_pretrained` on `name`, without executing remote code."""
    try:
        import transformers
    except ImportError:
        raise UserError('Grounding needs an extra: pip install ".[grounding]"') from None
    transformers.logging.disable_progress_bar()
    source = str(get_local_path(name)) if name.startswith(LOCAL) else name
    options |= {"trust_remote_code": False, "local_files_only": not download or source != name}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # silence the report of unused weights
    try:
        return getattr(transformers, library_class).from_pretrained(source, **options)
    except (OSError, SafetensorError, ValueError) as error:
        raise UserError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
