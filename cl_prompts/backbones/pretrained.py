"""Construction of a model whose weights are then read from a file."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cl_prompts.utils.errors import UserError

_RANDOM_FILLS = {
    *(Tensor.normal_, Tensor.uniform_),
    *(nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_),
}
_LOAD_ERRORS = (
    *(AssertionError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError),
    *(SafetensorError, pickle.UnpicklingError),
)


class SkipRandomInitialization(TorchFunctionMode):
    """Fills tensors with NaN instead of random numbers, in this thread only.

    On the meta device, a random fill would also import SymPy.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.erfinv_:  # the slow step of a truncated normal
            return args[0]
        if func in _RANDOM_FILLS:
            with torch.no_grad():
                return (args[0] if args else kwargs["tensor"]).fill_(torch.nan)
        return func(*args, **kwargs or {})


def build_pretrained_model(build: Callable[[], nn.Module], name: str, weights: Path) -> Any:
    """Return `build()`, which creates the backbone `name` and loads the file `weights` into it.

    Raises:
        UserError: If a file is corrupt, or lacks a weight that would have stayed random.
    """
    prefix = f"Cannot load the backbone {name} from {weights}"
    try:
        with SkipRandomInitialization():
            model = build()
    except _LOAD_ERRORS as error:
        reason = " ".join(str(error).split())[:300]
        if isinstance(error.__cause__ or error, pickle.UnpicklingError | EOFError):
            reason = "it is truncated or holds objects other than tensors, which are never loaded."
        raise UserError(f"{prefix}: {reason}") from error
    for key, parameter in model.named_parameters():
        if parameter.detach().flatten()[:1].isnan().any():
            raise UserError(f"{prefix}: the weight {key} is missing or NaN.")
    return model.eval()
