"""One training step: tensors to a loss and gradients, with no hook or device-to-host read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cl_prompts.model import PromptedClassifier
from cl_prompts.training.losses import Criterion, compute_masked_loss
from cl_prompts.utils.distributed import DistributedContext


@dataclass(frozen=True)
class TrainingStep:
    """Accumulates `model`'s gradients, scaled by `scaler`, in passes of `micro_batch_size` images.

    Attributes:
        auxiliary_loss: Maps the queries [batch, width] of all ranks to the method's own loss term.
    """

    model: PromptedClassifier
    criterion: Criterion
    auxiliary_loss: Callable[[Tensor], Tensor | float]
    scaler: torch.amp.GradScaler
    micro_batch_size: int
    distributed: DistributedContext

    def run(
        self, batch: Sequence[Tensor], class_mask: Tensor, global_batch_size: int
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's part of the loss [1] and its logits [images, classes], detached.

        Args:
            batch: This rank's images, labels and any further fields.
            class_mask: The classes [classes] that the loss is over.
            global_batch_size: The image count on all ranks.
        """
        with self.model.training_head.open_step(class_mask):
            return self._run_passes(batch, class_mask, global_batch_size)

    def _run_passes(
        self, batch: Sequence[Tensor], class_mask: Tensor, global_batch_size: int
    ) -> tuple[Tensor, Tensor]:
        pass_count = math.ceil(len(batch[1]) * self.model.train_scale**2 / self.micro_batch_size)
        if self.model.prompts.needs_whole_batch:
            pass_count = 1
        has_images = self.distributed.rank < global_batch_size  # otherwise it has a placeholder
        total, logits, queries = torch.zeros(1, device=batch[1].device), [], []
        for part in zip(*(field.tensor_split(pass_count) for field in batch), strict=True):
            loss, part_logits, query = self.compute_loss(part, class_mask)
            loss = has_images * len(part[1]) / global_batch_size * loss
            self.backpropagate(self.scaler.scale(loss))
            total += loss.detach()
            logits.append(part_logits.detach())
            queries.append(query)
        all_queries = self.distributed.gather_rows(torch.cat(queries), global_batch_size)
        auxiliary = self.auxiliary_loss(all_queries)
        if isinstance(auxiliary, Tensor) and auxiliary.requires_grad:
            auxiliary = auxiliary / self.distributed.world_size  # each rank computes all of it
            self.scaler.scale(auxiliary).backward()
            total += auxiliary.detach()
        return total, torch.cat(logits)

    def compute_loss(
        self, batch: Sequence[Tensor], class_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean loss, the logits and the queries of one micro-`batch`."""
        features, query = encoded = self.model.encode(batch[0])
        logits = self.model.classify(features)
        image_loss = self.model.compute_image_loss(batch, encoded, logits, class_mask)
        loss = compute_masked_loss(self.criterion, logits, batch[1], class_mask)
        return loss + image_loss, logits, query

    def backpropagate(self, loss: Tensor) -> None:
        """Add the gradients of the weighted and scaled `loss` of one micro-batch."""
        loss.backward()
