"""The optimizer of one task."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cl_prompts.heads import Head
from cl_prompts.heads.base import pad_rows
from cl_prompts.model import PromptedClassifier
from cl_prompts.settings import StrategySettings
from cl_prompts.utils.errors import UserError

# Called as `factory(parameter_groups, lr=lr)`, like a subclass of `Optimizer`.
OptimizerFactory = Callable[..., torch.optim.Optimizer]
# Called with a task's optimizer and its step count. The scheduler steps after each update.
SchedulerFactory = Callable[[torch.optim.Optimizer, int], torch.optim.lr_scheduler.LRScheduler]


def validate_factories(optimizer: object, scheduler: object, settings: StrategySettings) -> None:
    """Raise `UserError` unless `optimizer` and `scheduler` are None or factories for `settings`."""
    for name, factory in (("optimizer", optimizer), ("scheduler", scheduler)):
        if not (factory is None or callable(factory)):
            raise UserError(
                f"Each task gets a new {name}, so {name} must be a factory that builds one, "
                f"not an instance of {type(factory).__name__}."
            )
    for key in ("lr", "weight_decay"):
        if key in getattr(optimizer, "keywords", {}) and getattr(settings, key):
            raise UserError(
                f"The strategy's {key}={getattr(settings, key)} would replace the optimizer "
                f"factory's. Pass {key} to the strategy only."
            )


def build_optimizer(
    model: PromptedClassifier, settings: StrategySettings, factory: OptimizerFactory | None = None
) -> torch.optim.Optimizer:
    """Return a new optimizer for `model`'s trainable parameters, from `factory` or `settings`.

    The rows of masked classes stay fixed only with no earlier moments and no optimizer decay, so
    the head's decay is left to `decay_head`.
    """
    encoder = [*model.tower.parameters(), *model.prompts.parameters()]
    head = list(model.training_head.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in encoder if p.requires_grad]},
        {"params": head, "lr": settings.head_lr or settings.lr, "weight_decay": 0},
    ]
    if settings.weight_decay or factory is None:
        groups[0]["weight_decay"] = settings.weight_decay
    if factory is not None:
        return factory(groups, lr=settings.lr)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=0.9)
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, lr=settings.lr, fused=model.tower.device.type == "cuda")


@torch.no_grad()
def decay_head(
    head: Head, optimizer: torch.optim.Optimizer, weight_decay: float, class_mask: Tensor
) -> None:
    """Decay the classes in `class_mask` [classes] as `optimizer` decays other parameters."""
    group = optimizer.param_groups[-1]
    if not group.get("decoupled_weight_decay"):
        head.add_weight_decay(weight_decay, class_mask)
        return
    # A head writes its decay into the gradients, so empty ones receive it.
    gradients = {p: p.grad for p in head.parameters() if p.grad is not None}
    for parameter in gradients:
        parameter.grad = torch.zeros_like(parameter)
    head.add_weight_decay(weight_decay, class_mask)
    for parameter, gradient in gradients.items():
        parameter.sub_(group["lr"] * parameter.grad)
        parameter.grad = gradient


def replace_parameters(
    optimizer: torch.optim.Optimizer, old: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> None:
    """Make `optimizer` train `new` in place of `old`, by name. Added rows get zero moments."""
    replacements = {old[name]: new[name] for name in old if name in new}
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(each, each) for each in group["params"]]
    optimizer.param_groups[-1]["params"] += [new[name] for name in new if name not in old]
    for previous, parameter in replacements.items():
        for key, value in optimizer.state.pop(previous, {}).items():
            is_moment = isinstance(value, Tensor) and value.dim() > 0
            optimizer.state[parameter][key] = (
                pad_rows(value, len(parameter)) if is_moment else value
            )
