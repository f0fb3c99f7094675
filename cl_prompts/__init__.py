"""Prompt-based continual learning on Avalanche."""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from cl_prompts.utils.errors import UserError
from cl_prompts.utils.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from cl_prompts.api.convert import import_checkpoint
    from cl_prompts.api.description import describe
    from cl_prompts.api.learn import learn
    from cl_prompts.api.loading import load, load_all
    from cl_prompts.api.maintenance import calibrate, remove, rename, undo
    from cl_prompts.api.zero_shot import load_zero_shot
    from cl_prompts.grounding.grounder import load_grounder
    from cl_prompts.reporting.comparison.page import report
    from cl_prompts.runner.experiment import run, run_seeds
    from cl_prompts.sweeps.sweep import sweep

__version__ = "0.1.0"
__all__ = [
    "UserError",
    "calibrate",
    "describe",
    "import_checkpoint",
    "learn",
    "load",
    "load_all",
    "load_grounder",
    "load_zero_shot",
    "remove",
    "rename",
    "report",
    "run",
    "run_seeds",
    "sweep",
    "undo",
]

# Importing Avalanche warns about a solver that only its GEM strategy needs.
warnings.filterwarnings("ignore", message="no QP solver found")

# Imported on first use: torch and Avalanche take seconds, and `--help` needs neither.
_LAZY_MODULES = {
    "calibrate": "api.maintenance",
    "describe": "api.description",
    "import_checkpoint": "api.convert",
    "learn": "api.learn",
    "load": "api.loading",
    "load_all": "api.loading",
    "load_grounder": "grounding.grounder",
    "load_zero_shot": "api.zero_shot",
    "remove": "api.maintenance",
    "rename": "api.maintenance",
    "report": "reporting.comparison.page",
    "run": "runner.experiment",
    "run_seeds": "runner.experiment",
    "sweep": "sweeps.sweep",
    "undo": "api.maintenance",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with pause_garbage_collection():
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
