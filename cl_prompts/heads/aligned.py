"""Classifier alignment, as in SLCA (Zhang et al., 2023)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.heads.base import Head
from cl_prompts.heads.class_rows import (
    add_class_scatters,
    batch_by_class,
    compute_leading_rows,
    count_leading_rows_flops,
)
from cl_prompts.heads.drift import Drift
from cl_prompts.heads.linear import LinearHead
from cl_prompts.heads.statistics import MeansHead, PooledScatterHead
from cl_prompts.prompts import Prompts
from cl_prompts.settings import HeadSettings
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import convert_to_float64

_CLASS_BATCH_SIZE = 16  # bounds the memory of the float64 copies

# Maps standard normal noise [classes, samples, width + rank] to zero-mean samples.
_Sampler = Callable[[Tensor], Tensor]


class AlignedHead(MeansHead):
    """A copy of `linear`, retrained on a Gaussian for each class. `linear` is not changed.

    It stores full covariances. `build` returns a `LowRankAlignedHead` unless `alignment_rank` is 0.
    """

    needs_training_head = True
    rank = 0  # of a class's axes, if its covariance is not stored in full
    scatters: Tensor  # [classes, width, width]
    tasks: Tensor  # [classes], the index of the update that added each
    weight: Tensor  # [classes, width]
    bias: Tensor  # [classes]

    def __init__(self, linear: LinearHead, settings: HeadSettings | None = None) -> None:
        width = linear.width
        super().__init__(width)
        self._linear = (linear,)  # in a tuple, so that it is not saved twice
        self.settings = settings or HeadSettings(head="aligned")
        self._needs_alignment = False
        self._register_scatters()
        self.register_class_buffer("tasks", dtype=torch.long)
        self.register_class_buffer("weight", width)
        self.register_class_buffer("bias")

    @classmethod
    def build(cls, prompts: Prompts, settings: HeadSettings, training_head: Head | None) -> Self:
        head_class: Any = LowRankAlignedHead if settings.alignment_rank else cls
        return head_class(cast(LinearHead, training_head), settings)

    def accumulate(self, features: Tensor, labels: Tensor, counts: Tensor) -> None:
        self._add_deviations(*self.merge_means(features, labels, counts))
        counts, old = counts.to(self.counts), self.counts > 0
        is_kept = old & (counts == self.counts) & self.settings.keep_alignment
        self.tasks[(counts > 0) & ~old] = self.tasks[old].max() + 1 if old.any() else 0

        (linear,) = self._linear
        self.weight.copy_(self.weight.where(is_kept[:, None], linear.compute_rows()))
        self.bias.copy_(self.bias.where(is_kept, linear.bias))
        self._needs_alignment = bool(old.any())  # the first task's rows were trained together

    def fit(self) -> None:
        if self._needs_alignment:
            self._align(self.counts.nonzero()[:, 0])

    def estimate_task_cost(
        self, image_count: int, class_count: int, known_count: int, corrects_drift: bool
    ) -> Cost:
        width, fit_count = self.width, 2 * (known_count > class_count)
        step_count = fit_count * self.settings.alignment_epochs * known_count
        sample_flops = width * (4 * known_count + 2 * (self.rank or width) + 1000)
        flop_count: float = step_count * (
            self.settings.alignment_samples * sample_flops + 50 * known_count * width
        )
        if self.rank:
            row_count = image_count / class_count + self.rank
            flop_count += 2 * class_count * count_leading_rows_flops(row_count, width)
        else:
            flop_count += (2 * fit_count + 8 * corrects_drift) * known_count * width**3
        cost = super().estimate_task_cost(image_count, class_count, known_count, corrects_drift)
        return cost + Cost(flop_count + 8 * image_count * width**2, 2 * step_count)

    def apply_drift(self, drift: Drift) -> None:
        super().apply_drift(drift)
        self._map_scatters(drift)

    def select_classes(self, labels: Sequence[int]) -> None:
        super().select_classes(labels)
        self.tasks = self.tasks.unique(return_inverse=True)[1]  # the alignment needs no empty task

    def merge_classes(self, source: int, target: int) -> None:
        self._merge_scatters(source, target)
        super().merge_classes(source, target)

    def pool_scatters(self) -> Tensor:
        return self.scatters.sum(dim=0)

    def compute_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    @torch.enable_grad()
    def _align(self, known: Tensor) -> None:
        weight, bias = self.weight[known].requires_grad_(), self.bias[known].requires_grad_()
        tasks = self.tasks[known]
        membership = F.one_hot(tasks).to(weight)  # [classes, tasks]
        # Older means are shrunk a little, as their features have since moved.
        means = self.means[known] * (0.9 + 0.1 * (tasks[:, None] + 1) / membership.shape[1])
        sample_count = self.settings.alignment_samples  # of each class in an epoch, and in a batch
        is_fused = weight.is_cuda or weight.is_cpu
        optimizer = torch.optim.SGD([weight, bias], 0.01, 0.9, weight_decay=5e-4, fused=is_fused)
        epoch_count, map_noise = self.settings.alignment_epochs, self._build_sampler(known)
        for epoch in range(epoch_count):
            optimizer.param_groups[0]["lr"] = (
                0.01 * (1 + math.cos(math.pi * epoch / epoch_count)) / 2
            )
            # The CPU's generator gives every device the same samples.
            noise = torch.randn(len(known), sample_count, self.width + self.rank).to(means)
            samples = map_noise(noise).add_(means[:, None]).flatten(0, 1)
            for batch in torch.randperm(len(samples)).to(known.device).split(sample_count):
                logits = F.linear(samples[batch], weight, bias)
                if temperature := self.settings.alignment_temperature:
                    norms = (logits.square() @ membership + 1e-14).sqrt().mean(dim=1, keepdim=True)
                    logits = logits / (temperature * norms)
                optimizer.zero_grad()
                F.cross_entropy(logits, batch // sample_count).backward()
                optimizer.step()
        self.weight[known], self.bias[known] = weight.detach(), bias.detach()

    def _register_scatters(self) -> None:
        self.register_class_buffer("scatters", self.width, self.width)

    def _add_deviations(self, deviations: Tensor, labels: Tensor) -> None:
        add_class_scatters(self.scatters, deviations, labels)

    def _map_scatters(self, drift: Drift) -> None:
        for batch in self.scatters.split(_CLASS_BATCH_SIZE):
            batch.copy_(drift.map_scatter(batch))

    def _merge_scatters(self, source: int, target: int) -> None:
        self.scatters[target] += self.scatters[source]

    def _build_sampler(self, labels: Tensor) -> _Sampler:
        factors = self.scatters.new_empty(len(labels), self.width, self.width)
        batches = labels.split(_CLASS_BATCH_SIZE), factors.split(_CLASS_BATCH_SIZE)
        for batch, output in zip(*batches, strict=True):
            divisors = convert_to_float64(self.counts[batch] - 1).clamp_min(1)
            covariances = convert_to_float64(self.scatters[batch]) / divisors[:, None, None]
            variances = covariances.diagonal(dim1=1, dim2=2)
            # The second term outweighs the stored matrix's rounding, however large the features.
            variances += self.settings.alignment_variance + 1e-7 * variances.sum(1, keepdim=True)
            output.copy_(torch.linalg.cholesky(covariances).float())
        return lambda noise: noise @ factors.mT


class LowRankAlignedHead(PooledScatterHead, AlignedHead):
    """A class's scatter is its `alignment_rank` leading axes, plus the diagonal of the rest.

    The pooled scatter serves only the known score.
    """

    axes: Tensor  # [classes, rank, width]
    residuals: Tensor  # [classes, width]

    def _register_scatters(self) -> None:
        self.rank = min(self.settings.alignment_rank, self.width)
        self.register_class_buffer("axes", self.rank, self.width)
        self.register_class_buffer("residuals", self.width)
        self.register_buffer("scatter", torch.zeros(self.width, self.width))

    def _add_deviations(self, deviations: Tensor, labels: Tensor) -> None:
        self.scatter += (deviations.T @ deviations).float().to(self.scatter.device)
        for classes, batch in batch_by_class(deviations, labels, self.rank):
            self._add_rows(classes, batch)

    def _map_scatters(self, drift: Drift) -> None:
        self.scatter.copy_(drift.map_scatter(self.scatter))
        matrix = drift.matrix.float().to(self.axes.device)
        self.axes.copy_(self.axes @ matrix)
        self.residuals.copy_(self.residuals @ matrix.square())

    def _merge_scatters(self, source: int, target: int) -> None:
        self.residuals[target] += self.residuals[source]
        self._add_rows(torch.tensor([target]), convert_to_float64(self.axes[source, None]))

    def _add_rows(self, classes: Tensor, rows: Tensor) -> None:
        """Add the outer products of `rows` [classes, count, width] to the scatters of `classes`."""
        rows = torch.cat([convert_to_float64(self.axes[classes]), rows], dim=1)
        axes = compute_leading_rows(rows, self.rank)
        dropped = (rows.square().sum(dim=1) - axes.square().sum(dim=1)).clamp_min(0)
        self.axes[classes] = axes.float().to(self.axes.device)
        self.residuals[classes] += dropped.float().to(self.axes.device)

    def _build_sampler(self, labels: Tensor) -> _Sampler:
        divisors = (self.counts[labels, None, None] - 1).clamp_min(1)
        axes = self.axes[labels] / divisors.sqrt()
        scales = (self.residuals[labels, None] / divisors + self.settings.alignment_variance).sqrt()
        width = self.width
        return lambda noise: (noise[..., :width] * scales).baddbmm_(noise[..., width:], axes)
