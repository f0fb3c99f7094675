"""The epoch loop and the checkpoint state that all strategies share."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import BaseTemplate, SupervisedTemplate
from avalanche.training.utils import trigger_plugins
from torch import Tensor

from cl_prompts.utils.distributed import DistributedContext
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.rng import get_rng_state, set_rng_state


class EpochTemplate(SupervisedTemplate):
    """Avalanche's template with a new optimizer for each task, and epochs that can resume.

    Plugins get two more hooks, between which no other runs: `on_task_start` before the first epoch
    and `on_epoch_end` after each. A subclass implements `compute_gradients` and sets `scaler`.
    """

    device: torch.device
    loss: Tensor
    _stop_training: bool
    clock: Clock
    mbatch: Any
    mb_output: Tensor
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    distributed = DistributedContext()
    epoch_loss = math.nan

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Skip Avalanche's wrapper, which rejects keywords that no signature names, as settings are.
        # `SupervisedTemplate.__init__` still rejects any keyword that reaches it.
        super(BaseTemplate, cls).__init_subclass__(**kwargs)

    def compute_gradients(self, **kwargs: Any) -> None:
        """Set `loss` [1] and the scaled gradients for `mbatch`."""
        raise NotImplementedError

    def model_adaptation(self, model: Any = None) -> Any:
        """Avalanche also calls this for test experiences, which must not change the model."""
        return self.model if model is None else model

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        trigger_plugins(self, "on_task_start")
        for _ in range(self.clock.train_exp_epochs, self.train_epochs):
            self._before_training_epoch(**kwargs)
            if self._stop_training:
                self._stop_training = False
                break
            self.training_epoch(**kwargs)
            self._after_training_epoch(**kwargs)
            trigger_plugins(self, "on_epoch_end")

    def training_epoch(self, **kwargs: Any) -> None:
        losses = []
        for self.mbatch in self.dataloader:  # noqa: B020
            if self._stop_training:
                break
            self._unpack_minibatch()
            self._before_training_iteration(**kwargs)
            self.optimizer.zero_grad()
            self.compute_gradients(**kwargs)
            self.scaler.unscale_(self.optimizer)
            self._after_backward(**kwargs)
            self._before_update(**kwargs)
            self.optimizer_step()
            self._after_update(**kwargs)
            losses.append(self.loss)
            self._after_training_iteration(**kwargs)
        if losses:
            self.epoch_loss = torch.cat(losses).mean().item()  # the epoch's only device read
            if not math.isfinite(self.epoch_loss):
                raise UserError(
                    f"The loss became {self.epoch_loss} in task {self.clock.train_exp_counter + 1}."
                    " Lower lr, or use --precision fp32."
                )

    def optimizer_step(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """Return what lasts between tasks, as nested dicts and lists of tensors and JSON values."""
        return {"clock": dict(vars(self.clock)), "model": self.model.get_learned_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a `state` from `state_dict`. A subclass loads the model."""
        self.clock.__dict__.update(state["clock"])

    def get_epoch_state(self) -> dict[str, Any]:
        """Return what else lasts between the epochs of a task."""
        state = {"is_stopping": self._stop_training, "rng": get_rng_state(self.device)}
        return self.get_optimizer_state() | state

    def load_epoch_state(self, state: Mapping[str, Any]) -> None:
        """Load a `state` from `get_epoch_state`, once the same task has started."""
        self.load_optimizer_state(state)
        self._stop_training = state["is_stopping"]
        set_rng_state(state["rng"], self.device)

    def get_optimizer_state(self) -> dict[str, Any]:
        """Return the states of the current task's optimizer, gradient scaler and any scheduler."""
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        return state | ({"scheduler": self.scheduler.state_dict()} if self.scheduler else {})

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        """Load a `state` from `get_optimizer_state`."""
        # A run may resume on another device, so the implementation flags stay as they are.
        flags = [{"fused": group.get("fused")} for group in self.optimizer.param_groups]
        groups = list(map(dict.__or__, state["optimizer"]["param_groups"], flags))
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        self.scaler.load_state_dict(state["scaler"])
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
