"""The trained linear head of the papers."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_prompts.heads.base import UNKNOWN_LOGIT, Head, pad_rows
from cl_prompts.prompts import Prompts
from cl_prompts.settings import HeadSettings
from cl_prompts.settings.types import HeadInit


class LinearHead(Head):
    """A linear layer that gains a row, initialized by `init`, for each new class.

    With a `cosine_scale`, a logit is that times the cosine with the class's row, plus its bias.
    """

    known: Tensor  # [classes]

    def __init__(
        self, width: int, init: HeadInit = "torch", cosine_scale: float | None = None
    ) -> None:
        super().__init__(width)
        self.init = init
        self.cosine_scale = cosine_scale
        self.weight = nn.Parameter(torch.zeros(1, width))
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_class_buffer("known", dtype=torch.bool)

    @classmethod
    def build(cls, prompts: Prompts, settings: HeadSettings, training_head: Head | None) -> Self:
        return cls(prompts.width, settings.head_init, settings.cosine_scale)

    def add_classes(self, labels: Sequence[int]) -> None:
        super().add_classes(labels)
        weight, bias = (pad_rows(table, len(self.known)) for table in (self.weight, self.bias))
        is_known = self.known.tolist()
        if new := [label for label in labels if not is_known[label]]:
            layer = nn.Linear(self.width, len(new)).requires_grad_(False)
            if self.init == "zeros":
                layer.weight.zero_()
                layer.bias.zero_()
            elif self.init == "kaiming":
                layer.weight.normal_(std=math.sqrt(2 / len(new)))  # by fan-out
            layer.to(weight)
            weight[new], bias[new], self.known[new] = layer.weight, layer.bias, True
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def select_classes(self, labels: Sequence[int]) -> None:
        super().select_classes(labels)
        self.weight, self.bias = (
            nn.Parameter(table.detach()[list(labels)]) for table in (self.weight, self.bias)
        )

    @torch.no_grad()
    def merge_classes(self, source: int, target: int) -> None:
        """Average the two rows, which suits classes that look alike."""
        self.weight[target] = self.compute_rows()[[source, target]].mean(dim=0)
        self.bias[target] = self.bias[[source, target]].mean()

    @property
    def needs_initial_features(self) -> bool:
        return self.cosine_scale is not None

    @torch.no_grad()
    def initialize_class(self, label: int, features: Tensor) -> None:
        self.weight[label], self.bias[label] = features.mean(dim=0), 0

    def add_weight_decay(self, weight_decay: float, class_mask: Tensor) -> None:
        if self.weight.grad is not None:
            self.weight.grad += weight_decay * class_mask[:, None] * self.weight.detach()

    def compute_rows(self) -> Tensor:
        """Return the weights [classes, width], of unit length in a cosine head."""
        return self.weight if self.cosine_scale is None else F.normalize(self.weight, dim=1)

    def forward(self, features: Tensor) -> Tensor:
        if self.cosine_scale is not None:
            features = self.cosine_scale * F.normalize(features, dim=1)
        logits = F.linear(features, self.compute_rows(), self.bias)
        return logits.masked_fill(~self.known, UNKNOWN_LOGIT)
