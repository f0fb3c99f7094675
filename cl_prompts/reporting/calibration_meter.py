"""Accuracy and calibration error from running sums."""

import torch
from torch import Tensor

_BIN_COUNT = 15


class CalibrationMeter:
    """Accumulates `sums` [confidence bins, 3]: image count, correct count and total confidence."""

    def __init__(self, sums: list[list[float]] | None = None) -> None:
        self.sums = torch.tensor(sums or [[0, 0, 0]] * _BIN_COUNT, dtype=torch.float64)

    def add(self, logits: Tensor, labels: Tensor) -> None:
        """Accumulate a batch of `logits` [images, classes] and `labels` [images]."""
        self.add_confidences(logits.softmax(dim=1).amax(dim=1), logits.argmax(dim=1) == labels)

    def add_confidences(self, confidences: Tensor, is_correct: Tensor) -> None:
        """Accumulate the probabilities `confidences` [images] of predictions, with `is_correct`."""
        confidences, is_correct = confidences.cpu().double(), is_correct.cpu()
        bin_indices = (_BIN_COUNT * confidences).long().clamp(0, _BIN_COUNT - 1)
        rows = torch.stack([torch.ones_like(confidences), is_correct, confidences], 1)
        self.sums.index_add_(0, bin_indices, rows)

    def __add__(self, other: "CalibrationMeter") -> "CalibrationMeter":
        return CalibrationMeter((self.sums + other.sums).tolist())

    @property
    def images(self) -> int:
        return int(self.sums[:, 0].sum())

    @property
    def correct_count(self) -> int:
        return int(self.sums[:, 1].sum())

    @property
    def accuracy(self) -> float:
        return 100 * self.correct_count / self.images

    @property
    def calibration_error(self) -> float:
        """The expected calibration error (Guo et al., 2017), in percent."""
        return 100 * float((self.sums[:, 1] - self.sums[:, 2]).abs().sum()) / self.images
