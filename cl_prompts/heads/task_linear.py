"""A linear layer for each task, as in S-Prompts (Wang et al., NeurIPS 2022)."""

from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.base import Head, ImageEncoder
from cl_prompts.heads.linear import LinearHead
from cl_prompts.heads.statistics import StatisticsHead
from cl_prompts.prompts import Prompts
from cl_prompts.prompts.task_prompts import TaskPrompts
from cl_prompts.settings import HeadSettings
from cl_prompts.utils.errors import UserError

# Not `UNKNOWN_LOGIT`, with which one wrong selection would dominate the calibration's loss.
_OTHER_TASK_MARGIN = 1.0


class TaskLinearHead(StatisticsHead):
    """Keeps the rows that `linear` learns in each task, and applies those of the selected task.

    Every task trains new rows, also for known classes. Classes that the selected task lacks score
    below all that it has.
    """

    needs_training_head = True
    weight: Tensor  # [classes, tasks, width]
    bias: Tensor  # [classes, tasks]
    has_row: Tensor  # [classes, tasks]

    def __init__(self, linear: LinearHead) -> None:
        super().__init__(linear.width)
        self._linear = (linear,)  # in a tuple, so that it is not saved twice
        self.register_class_buffer("weight", 1, linear.width)
        self.register_class_buffer("bias", 1)
        self.register_class_buffer("has_row", 1, dtype=torch.bool)

    @classmethod
    def build(cls, prompts: Prompts, settings: HeadSettings, training_head: Head | None) -> Self:
        if not isinstance(prompts, TaskPrompts) or settings.cosine_scale is not None:
            raise UserError(
                "head=task-linear needs a method that selects a task, such as s-prompts, "
                "and no cosine_scale."
            )
        return cls(cast(LinearHead, training_head))

    def start_task(self, adapted_count: int) -> None:
        padding = 0, adapted_count - self.bias.shape[1]
        self.weight = F.pad(self.weight, (0, 0, *padding))
        self.bias, self.has_row = F.pad(self.bias, padding), F.pad(self.has_row, padding)
        self._linear[0].known.fill_(False)  # so `add_classes` initializes the task's rows again

    @property
    def feature_width(self) -> int:
        return self.width + self.bias.shape[1]

    def extend_features(
        self, features: Tensor, query: Tensor, prompts: Prompts, encode: ImageEncoder
    ) -> Tensor:
        """Append the one-hot selected task."""
        if self.bias.shape[1] == 1:
            return F.pad(features, (0, 1), value=1.0)
        return torch.cat([features, cast(TaskPrompts, prompts).router(query)[:, 0]], dim=1)

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        classes, (linear,) = labels.unique(), self._linear
        self.weight[classes, -1] = linear.weight[classes]
        self.bias[classes, -1], self.has_row[classes, -1] = linear.bias[classes], True

    def compute_logits(self, features: Tensor) -> Tensor:
        features, selection = features[:, : self.width], features[:, self.width :]
        by_task = F.linear(features, self.weight.flatten(0, 1), self.bias.flatten())
        logits = (by_task.unflatten(1, self.bias.shape) * selection[:, None]).sum(dim=2)
        has_row = selection @ self.has_row.T.float() > 0
        # The other classes' logits are 0 here, which can only lower the minimum.
        return logits.where(has_row, logits.amin(dim=1, keepdim=True) - _OTHER_TASK_MARGIN)
