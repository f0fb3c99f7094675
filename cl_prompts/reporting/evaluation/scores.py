"""The report of `evaluate`. Scores are in percent."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from cl_prompts.data.sources import EncodedImage
from cl_prompts.reporting.calibration_meter import CalibrationMeter

_CONFUSED_PAIR_COUNT = 10


@dataclass(frozen=True)
class Predictions:
    """A model's `class_names`, and lists with one entry for each image."""

    class_names: list[str]
    paths: list[EncodedImage]
    true_names: list[str]  # may be outside `class_names`
    predicted_names: list[str]
    probabilities: list[float]  # of the predicted class
    known_scores: list[float]

    def list_known_indices(self) -> list[int]:
        """Return the indices of the images whose true class the model has."""
        names = set(self.class_names)
        return [index for index, name in enumerate(self.true_names) if name in names]

    def count_pairs(self) -> Counter[tuple[str, str]]:
        """Return the confusion matrix of those images, by true and predicted name."""
        indices = self.list_known_indices()
        return Counter((self.true_names[i], self.predicted_names[i]) for i in indices)


def compute_report(predictions: Predictions, threshold: float | None) -> dict[str, Any]:
    """Return the scores of `predictions`, for a model with the known `threshold`."""
    indices, pairs = predictions.list_known_indices(), predictions.count_pairs()
    true_counts = Counter(predictions.true_names[i] for i in indices)
    predicted_counts = Counter(predictions.predicted_names[i] for i in indices)
    classes: list[dict[str, Any]] = [
        {
            "name": name,
            "images": true_counts[name],
            "precision": _compute_percent(pairs[name, name], predicted_counts[name]),
            "recall": _compute_percent(pairs[name, name], true_counts[name]),
        }
        for name in dict.fromkeys(predictions.class_names)
        if true_counts[name] or predicted_counts[name]
    ]
    confusions = [
        {"label": true_name, "predicted": predicted_name, "images": count}
        for (true_name, predicted_name), count in pairs.most_common()
        if true_name != predicted_name
    ]
    probabilities = [predictions.probabilities[i] for i in indices]
    is_correct = [predictions.true_names[i] == predictions.predicted_names[i] for i in indices]
    meter = CalibrationMeter()
    meter.add_confidences(torch.tensor(probabilities), torch.tensor(is_correct))
    return {
        "images": len(indices),
        "accuracy": meter.accuracy,
        "class_accuracy": fmean(each["recall"] for each in classes if each["images"]),
        "mean_probability": 100 * fmean(probabilities),
        "calibration_error": meter.calibration_error,
        **_score_rejection(predictions, threshold),
        "classes": classes,
        "confusions": confusions[:_CONFUSED_PAIR_COUNT],
    }


def _score_rejection(predictions: Predictions, threshold: float | None) -> dict[str, Any]:
    scores = torch.tensor(predictions.known_scores, dtype=torch.float64)
    is_known = torch.zeros(len(scores), dtype=torch.bool)
    is_known[predictions.list_known_indices()] = True
    report: dict[str, Any] = {"unknown_images": int((~is_known).sum())}
    if report["unknown_images"]:
        from sklearn.metrics import roc_auc_score  # slow to import

        report["known_auroc"] = 100 * float(roc_auc_score(is_known, scores))
    if threshold is not None:
        is_accepted = (scores >= threshold).double()
        report["known_accepted"] = 100 * float(is_accepted[is_known].mean())
        if report["unknown_images"]:
            report["unknown_rejected"] = 100 * float(1 - is_accepted[~is_known].mean())
    return report


def _compute_percent(count: int, total_count: int) -> float | None:
    return 100 * count / total_count if total_count else None
