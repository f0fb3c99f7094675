"""One prompt for each task, selected by a router that is fitted to the task's queries."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.prompts.base import Prompts
from cl_prompts.prompts.routers import Router
from cl_prompts.prompts.task import TaskData


class TaskRouter(Router):
    """Selects the newest task's component in training, and an inferred task's in evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.task_count = 0
        self._selects_newest = False

    def grow(self, count: int) -> None:
        self.task_count += count

    @abstractmethod
    def fit(self, queries: Tensor, labels: Tensor) -> None:
        """Learn the newest task from its `queries` [images, width] and CPU `labels` [images]."""

    @abstractmethod
    def infer_tasks(self, query: Tensor) -> Tensor:
        """Map `query` [batch, width] to task indices [batch]."""

    def compute_training_weights(self, query: Tensor) -> Tensor:
        """Return the weights [1, 1, tasks] that all images share in training."""
        return self._compute_newest_weights(query)

    @contextmanager
    def select_newest_task(self) -> Iterator[None]:
        """Return a context in which every image gets the newest task's component alone."""
        self._selects_newest = True
        try:
            yield
        finally:
            self._selects_newest = False

    def forward(self, query: Tensor) -> Tensor:
        if self._selects_newest:
            return self._compute_newest_weights(query)
        if self.training:
            return self.compute_training_weights(query)
        tasks = torch.arange(self.task_count, device=query.device)
        return (self.infer_tasks(query)[:, None, None] == tasks).to(query.dtype)

    def _compute_newest_weights(self, query: Tensor) -> Tensor:
        return F.pad(query.new_ones(1, 1, 1), (self.task_count - 1, 0))


class TaskPrompts(Prompts):
    """The base of methods whose only pool has a `TaskRouter`, and gains a component a task."""

    trains_on_query = False

    @property
    def router(self) -> TaskRouter:
        return cast(TaskRouter, self.list_pools()[0].router)

    def prepare_task(self, task: TaskData) -> None:
        self.router.fit(task.get_queries(), task.labels)

    def count_hook_passes(self, image_count: int) -> int:
        return image_count
