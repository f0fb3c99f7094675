"""The training steps of a `PromptStrategy`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cl_prompts.data.loading.loader import ImageLoader
from cl_prompts.plugins import compatibility
from cl_prompts.settings import StrategySettings
from cl_prompts.strategies.evaluation import EvaluatingTemplate
from cl_prompts.strategies.hooked_step import HookedStep, has_micro_batch_hooks
from cl_prompts.strategies.online import (
    TaskProgress,
)
from cl_prompts.training import losses
from cl_prompts.training.optimizer import (
    decay_head,
    replace_parameters,
)
from cl_prompts.training.step import TrainingStep
from cl_prompts.training.step_graph import StepGraph
from cl_prompts.training.task_features import TaskFeatures

_GRAPH_DEVICE_TYPE = "cuda"


class SteppingTemplate(EvaluatingTemplate):
    """Takes each step on the current classes. A subclass starts the task and its optimizer."""

    settings: StrategySettings
    micro_batch: int
    task_progress: TaskProgress
    _head_parameters: dict[str, torch.nn.Parameter]
    mb_encoded: tuple[Tensor, Tensor] | None = None  # the features and queries of one pass
    task_features: TaskFeatures
    _step_graph: StepGraph | None = None
    _step_count = 0  # of the current task, if it has a scheduler

    def auxiliary_loss(self, queries: Tensor) -> Tensor | float:
        """Return the method's own term of a step's loss, from all its `queries` [batch, width]."""
        return self.model.prompts.loss(queries)

    def training_epoch(self, **kwargs: Any) -> None:
        loader, labels = self.dataloader, set(self._list_current_classes())
        self._sync_classes()
        self._is_hooked = has_micro_batch_hooks(self, SteppingTemplate)
        is_image_loader = isinstance(loader, ImageLoader)
        self._loads_only_task = is_image_loader and all(s.label in labels for s in loader.samples)
        is_plain = not self._is_hooked and self.distributed.world_size == 1
        if self.settings.cuda_graph and is_plain and self.device.type == _GRAPH_DEVICE_TYPE:
            self._step_graph = StepGraph(self.model)
        try:
            super().training_epoch(**kwargs)
        finally:
            self._step_graph = None

    def _before_eval(self, **kwargs: Any) -> None:
        self._step_graph = None  # a change of mode frees caches whose memory the graph reads
        super()._before_eval(**kwargs)

    def _before_training_iteration(self, **kwargs: Any) -> None:
        loaded_labels = self.mb_y
        super()._before_training_iteration(**kwargs)
        compatibility.copy_aliased_parameters(self)
        if self._task_labels is not self.model.task_classes[-1]:  # after `add_classes`
            self._sync_classes()
        # Labels from outside the task, such as replayed ones, join the loss of the whole batch.
        # Without any, reusing one mask spares the text head a read from the device.
        self._class_mask = self._task_mask
        if not (self._loads_only_task and self.mb_y is loaded_labels):
            self._class_mask = self._task_mask.index_fill(0, self.mb_y, True)

    def _list_current_classes(self) -> list[int]:
        is_online = self.task_progress.is_online
        return self.task_features.classes if is_online else self.model.task_classes[-1]

    def _sync_classes(self) -> None:
        """Update the class mask and the optimizer, as a plugin may add classes during a task."""
        model = self.model
        self._task_labels, labels = model.task_classes[-1], self._list_current_classes()
        mask = torch.zeros(max(model.known_classes) + 1, dtype=torch.bool, device=self.device)
        mask[labels if self.settings.mask_old_classes else sorted(model.known_classes)] = True
        parameters = dict(model.training_head.named_parameters())
        replace_parameters(self.optimizer, self._head_parameters, parameters)
        self._task_mask, self._head_parameters = mask, parameters

    def compute_gradients(self, **kwargs: Any) -> None:
        model, batch, step_index = self.model, self.mbatch, self.clock.train_epoch_iterations
        if not model.training:  # RWalk leaves it in evaluation mode
            model.train()
        self.global_batch_size = len(self.mb_y)
        if self.distributed.world_size > 1:
            remaining_count = len(self.adapted_dataset) - step_index * self.train_mb_size
            self.global_batch_size = min(self.train_mb_size, remaining_count)
        parts = model, self._criterion, self.auxiliary_loss, self.scaler, self.micro_batch
        fields = *parts, self.distributed
        step = HookedStep(*fields, self, kwargs) if self._is_hooked else TrainingStep(*fields)
        run_step = partial(
            step.run, class_mask=self._class_mask, global_batch_size=self.global_batch_size
        )
        if self._step_graph and self._class_mask is self._task_mask:
            key = tuple(self._task_labels), model.train_scale
            self.loss, self.mb_output = self._step_graph.run(run_step, batch, key)
        else:
            self.loss, self.mb_output = run_step(batch)
        self.mbatch = batch
        if step_index == 0 and model.is_adapting:
            model.validate_gradients()
        if self.distributed.world_size > 1:
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            self.distributed.all_reduce_sum([*gradients, self.loss])

    def optimizer_step(self) -> None:
        if self.settings.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip_norm)
        if weight_decay := self.settings.weight_decay:
            decay_head(self.model.training_head, self.optimizer, weight_decay, self._class_mask)
        super().optimizer_step()
        # Short mini-batches add steps to an online task. They keep the last rate.
        if self.scheduler and self.scheduler.last_epoch + 1 < self._step_count:
            self.scheduler.step()

    def forward(self) -> Tensor:
        is_training = self.is_training
        self.mb_encoded = self.model.encode(self.mb_x) if is_training else self.encode_test_batch()
        return self.model.classify(self.mb_encoded[0])

    def criterion(self) -> Tensor:
        logits, labels = self.mb_output, self.mb_y
        if self.is_training:
            loss = losses.compute_masked_loss(self._criterion, logits, labels, self._class_mask)
            if (encoded := self.mb_encoded) is None:  # after an overriding `forward`
                return loss
            return loss + self.model.compute_image_loss(
                self.mbatch, encoded, logits, self._class_mask
            )
        if not self.model.task_classes:  # Avalanche may evaluate before any training
            return losses.compute_chance_loss(labels)
        return losses.compute_evaluation_loss(self._criterion, logits, labels)
