"""Deferral of the slow imports that libraries make for features that no command uses.

Only the `clprompts` process installs this. A listed importer gets proxies that import on first use.
`sys.modules` never holds a proxy, so all other code gets the real modules.
"""

import atexit
import builtins
import gc
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from cl_prompts.utils.garbage_collection import pause_garbage_collection

_MATPLOTLIB = {"matplotlib", "matplotlib.axes", "matplotlib.figure", "matplotlib.pyplot"}

# The deferred modules of each importer. A proxy supports calls, attributes and `isinstance`, so the
# importer must not subclass or catch what it imports from them.
DEFERRED_IMPORTS = {
    "avalanche.benchmarks.datasets.cub200.cub200": {"gdown"},
    "avalanche.evaluation.metric_results": _MATPLOTLIB,
    "avalanche.evaluation.metric_utils": _MATPLOTLIB,
    "avalanche.evaluation.metrics.confusion_matrix": _MATPLOTLIB | {"wandb"},
    "avalanche.evaluation.metrics.gpu_usage": {"GPUtil"},
    "avalanche.evaluation.metrics.labels_repartition": _MATPLOTLIB,
    "avalanche.evaluation.metrics.mean_scores": _MATPLOTLIB,
    "avalanche.evaluation.metrics.topk_acc": {"torchmetrics", "torchmetrics.functional"},
    "avalanche.logging.tensorboard_logger": _MATPLOTLIB | {"torch.utils.tensorboard"},
    "avalanche.logging.wandb_logger": _MATPLOTLIB,
    "avalanche.models.generator": _MATPLOTLIB,
    "avalanche.training.plugins.gem": {"qpsolvers"},
    "open_clip.hf_model": {"transformers", "transformers.modeling_outputs"},
    # timm then reports no `varlen` attention, which only its NaFlex models use.
    "timm.layers.attention_flex": {
        "torch.nn.attention.flex_attention",
        "torch.nn.attention.varlen",
    },
    "timm.models._hub": {"huggingface_hub"},
    "timm.utils.summary": {"wandb"},
    "torchvision.ops.roi_align": {"torch._dynamo.utils"},
}

# These are imported before any model exists, so freezing after them retains no large garbage.
_FROZEN_PACKAGES = {"avalanche", "timm", "torch", "torchvision"}

# These decorate functions with `torch.compiler.disable`, which imports Dynamo at once.
_DYNAMO_DECORATOR_USERS = {"open_clip.loss", "timm.layers.typing"}


def install_import_hook() -> None:
    """Apply `DEFERRED_IMPORTS`, and exempt the large libraries from garbage collection."""
    sys.meta_path.insert(0, _Finder())
    atexit.register(_prepare_shutdown)


def _prepare_shutdown() -> None:
    """Shutdown is faster with frozen objects, but Dynamo's Triton would report them as leaks."""
    if "torch._dynamo" in sys.modules:
        gc.unfreeze()


def _defer_dynamo() -> AbstractContextManager[object]:
    """Substitute torch's own variant of the decorator, which imports Dynamo on the first call."""
    from unittest.mock import patch

    import torch

    return patch.object(torch.compiler, "disable", torch._disable_dynamo)


class _Proxy:
    """The module or attribute with the dotted `name`, which is imported on first use."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        # `typing` and `inspect` probe for these in annotations and signatures.
        if attribute.startswith("_") and attribute != "__version__":
            raise AttributeError(attribute)
        return getattr(pkgutil.resolve_name(self.__name), attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.__name)(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, pkgutil.resolve_name(self.__name))


def _import_deferred(
    deferred: set[str],
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    """As `__import__`, but return proxies for the modules in `deferred`."""
    if level or name not in deferred:
        return builtins.__import__(name, globals, locals, fromlist, level)
    if fromlist:
        return SimpleNamespace(**{each: _Proxy(f"{name}.{each}") for each in fromlist})
    package, _, submodule = name.partition(".")
    proxy = _Proxy(package)
    if submodule:  # `import a.b as c` reads the attribute `b` at once
        setattr(proxy, submodule, _Proxy(name))
    return proxy


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if deferred := DEFERRED_IMPORTS.get(self.name):
            import_function = partial(_import_deferred, deferred)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_function}
        decorator_patch = _defer_dynamo() if self.name in _DYNAMO_DECORATOR_USERS else nullcontext()
        with pause_garbage_collection(), decorator_patch:
            super().exec_module(module)
            if self.name in _FROZEN_PACKAGES:
                gc.freeze()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in DEFERRED_IMPORTS.keys() | _FROZEN_PACKAGES | _DYNAMO_DECORATOR_USERS:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
