"""The head with which RanPAC and EASE train their adapters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_prompts.heads.base import UNKNOWN_LOGIT, Head, pad_rows
from cl_prompts.prompts import kaiming_uniform


class CosineHead(Head):
    """A logit is a learned `scale` times the cosine with the class's row.

    New classes get random rows, and reset the scale to 1.
    """

    known: Tensor  # [classes]

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.weight = nn.Parameter(torch.zeros(1, width))
        self.scale = nn.Parameter(torch.ones(1))
        self.register_class_buffer("known", dtype=torch.bool)

    def add_classes(self, labels: Sequence[int]) -> None:
        super().add_classes(labels)
        is_known = self.known.tolist()
        if new := [label for label in labels if not is_known[label]]:
            weight = pad_rows(self.weight, len(is_known))
            weight[new], self.known[new] = kaiming_uniform(len(new), weight).to(weight), True
            self.weight, self.scale = nn.Parameter(weight), nn.Parameter(weight.new_ones(1))

    def select_classes(self, labels: Sequence[int]) -> None:
        super().select_classes(labels)
        self.weight = nn.Parameter(self.weight.detach()[list(labels)])

    @torch.no_grad()
    def merge_classes(self, source: int, target: int) -> None:
        """Average the two directions, which suits classes that look alike."""
        self.weight[target] = F.normalize(self.weight[[source, target]], dim=1).mean(dim=0)

    def add_weight_decay(self, weight_decay: float, class_mask: Tensor) -> None:
        if self.weight.grad is not None and self.scale.grad is not None:
            self.weight.grad += weight_decay * class_mask[:, None] * self.weight.detach()
            self.scale.grad += weight_decay * self.scale.detach()

    def forward(self, features: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(features, dim=1), F.normalize(self.weight, dim=1))
        return (self.scale * cosines).masked_fill(~self.known, UNKNOWN_LOGIT)
