"""Experience replay, the reference that keeps images."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin


class ReservoirReplayPlugin(SupervisedPlugin):
    """Keeps a uniform sample of `size` images of the earlier tasks, and adds some to each batch.

    Unlike Avalanche's `ReplayPlugin`, it uses the strategy's seeded and cached image loader.

    Attributes:
        datasets: The training set of each finished task. Only the images in `entries` are read.
        entries: The index in `datasets`, and the index in that, of each image in the buffer.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.datasets: list[Any] = []
        self.entries: list[tuple[int, int]] = []

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        indices_by_task: dict[int, list[int]] = {}
        for task, index in sorted(self.entries):
            indices_by_task.setdefault(task, []).append(index)
        strategy.replayed_datasets = [
            self.datasets[task].subset(indices) for task, indices in indices_by_task.items()
        ]

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        dataset, task = strategy.experience.dataset, len(self.datasets)
        seen_count = sum(map(len, self.datasets))
        for index, draw in enumerate(torch.rand(len(dataset), dtype=torch.float64).tolist()):
            if len(self.entries) < self.size:
                self.entries.append((task, index))
            elif (slot := int(draw * (seen_count + index + 1))) < self.size:
                self.entries[slot] = task, index
        self.datasets.append(dataset)
