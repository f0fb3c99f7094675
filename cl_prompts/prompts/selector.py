"""HiDe-Prompt's task selector."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.prompts.alignment import ALIGNMENT_EPOCH_COUNT, CENTROID_COUNT, align_classifier
from cl_prompts.prompts.clustering import Clusters, cluster_features
from cl_prompts.prompts.task_prompts import TaskRouter
from cl_prompts.utils.cost import Cost

_BATCH_SIZE = 24
_LEARNING_RATE = 5e-4 * _BATCH_SIZE / 256
_INITIAL_GAIN = 0.02 * 768**0.5  # the released std of 0.02 on ViT-B, and its gain at other widths
_LAYER_NAMES = "hidden_layer", "output_layer", "class_layer"


class ClassifierRouter(TaskRouter):
    """An MLP classifies the query, and the task of that class is selected.

    It has an entry for each class of each task, so a class may recur. The MLP trains for
    `epoch_count` epochs on a task's queries, and is then aligned on the centroids of all entries.
    In training, `momentum` of the weight is shared among the earlier tasks.
    """

    # Each is [outputs, inputs + 1], with the bias in the last column.
    hidden_layer: Tensor
    output_layer: Tensor
    class_layer: Tensor
    # Each has a row for every entry. The last three are the `Clusters` of its queries.
    tasks: Tensor
    labels: Tensor
    means: Tensor
    variances: Tensor
    counts: Tensor

    def __init__(self, width: int, *, momentum: float, epoch_count: int) -> None:
        super().__init__()
        self.width, self.momentum, self.epoch_count = width, momentum, epoch_count
        self.register_buffer("hidden_layer", self._draw_layer(2 * width, width))
        self.register_buffer("output_layer", self._draw_layer(width, 2 * width))
        for name, rows in self._build_entries([]).items():
            self.register_buffer(name, rows)

    def add_classes(self, labels: Sequence[int]) -> None:
        """Add an entry for each of `labels` in the newest task."""
        for name, rows in self._build_entries(labels).items():
            table = getattr(self, name)
            setattr(self, name, torch.cat([table, rows.to(table.device)]))

    def cluster_task(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Clusters]:
        """Return the entries [classes] of the newest task's sorted `labels`, and their clusters."""
        classes = labels.unique()
        is_match = (self.labels.cpu() == classes[:, None]) & (
            self.tasks.cpu() == self.task_count - 1
        )
        groups = [features[(labels == label).nonzero()[:, 0]] for label in classes]
        return is_match.nonzero()[:, 1], cluster_features(groups, CENTROID_COUNT)

    def fit(self, queries: Tensor, labels: Tensor) -> None:
        entries, clusters = self.cluster_task(queries, labels)
        self.means[entries], self.variances[entries], self.counts[entries] = clusters
        layers = [getattr(self, name).clone().requires_grad_() for name in _LAYER_NAMES]
        targets = labels.unique(return_inverse=True)[1].to(queries.device)
        self._train_layers(layers, queries, targets, entries.to(queries.device))
        if earlier_count := len(self.tasks) - len(entries):
            all_clusters = Clusters(self.means, self.variances, self.counts)
            classify = partial(_apply_layers, layers)
            align_classifier(classify, layers, all_clusters, _BATCH_SIZE, earlier_count)
        for name, layer in zip(_LAYER_NAMES, layers, strict=True):
            setattr(self, name, layer.detach())

    def estimate_fit_cost(self, image_count: int, earlier_count: int) -> Cost:
        """Return the cost of `fit` on `image_count` queries, after `earlier_count` entries."""
        step_count = (
            self.epoch_count * image_count / _BATCH_SIZE + ALIGNMENT_EPOCH_COUNT * earlier_count
        )
        return Cost(step_count * 4 * self.width**2 * (6 * _BATCH_SIZE + 100), 3 * step_count)

    def infer_tasks(self, query: Tensor) -> Tensor:
        logits = _apply_layers([getattr(self, name) for name in _LAYER_NAMES], query)
        return self.tasks[logits.argmax(dim=1)]

    def compute_training_weights(self, query: Tensor) -> Tensor:
        if not (earlier_count := self.task_count - 1):
            return super().compute_training_weights(query)
        earlier = query.new_full((1, 1, earlier_count), self.momentum / earlier_count)
        return F.pad(earlier, (0, 1), value=1 - self.momentum)

    @torch.enable_grad()
    def _train_layers(
        self, layers: list[Tensor], queries: Tensor, targets: Tensor, entries: Tensor
    ) -> None:
        optimizer = torch.optim.Adam(
            layers, _LEARNING_RATE, fused=queries.is_cuda or queries.is_cpu
        )
        for _ in range(self.epoch_count):
            order = torch.randperm(len(queries)).to(queries.device)
            batches = queries[order].split(_BATCH_SIZE), targets[order].split(_BATCH_SIZE)
            for batch, batch_targets in zip(*batches, strict=True):
                optimizer.zero_grad()
                logits = _apply_layers(layers, batch).index_select(1, entries)
                F.cross_entropy(logits, batch_targets).backward()
                torch.nn.utils.clip_grad_norm_(layers, 1.0)
                optimizer.step()

    def _build_entries(self, labels: Sequence[int]) -> dict[str, Tensor]:
        count = len(labels)
        return {
            "class_layer": self._draw_layer(count, self.width),
            "tasks": torch.full((count,), self.task_count - 1),
            "labels": torch.tensor(labels, dtype=torch.long),
            "means": torch.zeros(count, CENTROID_COUNT, self.width),
            "variances": torch.zeros(count, CENTROID_COUNT, self.width),
            "counts": torch.zeros(count, CENTROID_COUNT),
        }

    def _draw_layer(self, output_count: int, input_count: int) -> Tensor:
        std = _INITIAL_GAIN / self.width**0.5
        return F.pad(std * torch.randn(output_count, input_count), (0, 1))


def _apply_layers(layers: Sequence[Tensor], queries: Tensor) -> Tensor:
    hidden, output, classes = ((layer[:, :-1], layer[:, -1]) for layer in layers)
    return F.linear(F.linear(F.gelu(F.linear(queries, *hidden)), *output), *classes)
