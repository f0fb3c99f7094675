"""Learning-rate schedules that restart with each task."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche.core import SupervisedPlugin


def quarter_cosine(epoch: int, epoch_count: int) -> float:
    """Return CODA-Prompt's factor for `epoch`. As in its code, the first two epochs have 1."""
    if epoch < 2:
        return 1.0
    return math.cos(99 * math.pi * (epoch - 1) / (200 * (epoch_count - 1)))


def warmup_cosine(epoch: int, epoch_count: int) -> float:
    """Return VPT's factor for `epoch`: up from 0 over `epoch_count // 10`, then half a cosine."""
    warmup = epoch_count // 10
    if epoch < warmup:
        return epoch / warmup
    return _compute_half_cosine(epoch - warmup, epoch_count - warmup)


def _compute_half_cosine(step: int, step_count: int) -> float:
    return (1 + math.cos(math.pi * step / step_count)) / 2


class EpochSchedule(SupervisedPlugin):
    """Scales the learning rate by `factor(epoch, epoch_count)`.

    Avalanche's own scheduler plugin stays bound to the first task's optimizer.
    """

    stateless = True

    def __init__(self, factor: Callable[[int, int], float]) -> None:
        super().__init__()
        self.factor = factor

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        _scale_rate(strategy, self.factor(strategy.clock.train_exp_epochs, strategy.train_epochs))


class StepCosine(SupervisedPlugin):
    """Half a cosine over a task's steps, for tasks too short to schedule by epoch."""

    stateless = True

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        step_count = strategy.train_epochs * len(strategy.dataloader)
        _scale_rate(strategy, _compute_half_cosine(strategy.clock.train_exp_iterations, step_count))


class FlatWarmupCosine(SupervisedPlugin):
    """CoOp's schedule: one epoch at a rate of 1e-5, then a cosine that starts one epoch late."""

    stateless = True

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        epoch, epoch_count = strategy.clock.train_exp_epochs, strategy.train_epochs
        _scale_rate(
            strategy,
            _compute_half_cosine(epoch - 1, epoch_count) if epoch else 1e-5 / strategy.settings.lr,
        )


class StepDecay(SupervisedPlugin):
    """A tenth of the learning rate after the strategy's `decay_fraction` of the epochs."""

    stateless = True

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        decay_epoch = max(1, round(strategy.settings.decay_fraction * strategy.train_epochs))
        _scale_rate(strategy, 1.0 if strategy.clock.train_exp_epochs < decay_epoch else 0.1)


def _scale_rate(strategy: Any, factor: float) -> None:
    for group in strategy.optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


SCHEDULES: dict[str, Callable[[], SupervisedPlugin] | None] = {
    "quarter-cosine": partial(EpochSchedule, quarter_cosine),
    "cosine": partial(EpochSchedule, _compute_half_cosine),
    "warmup-cosine": partial(EpochSchedule, warmup_cosine),
    "flat-warmup-cosine": FlatWarmupCosine,
    "step-cosine": StepCosine,
    "decay": StepDecay,
    "constant": None,
}
