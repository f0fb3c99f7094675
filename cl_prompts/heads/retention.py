"""An estimate of earlier classes' accuracy after an update, from no earlier image.

Features of those classes are sampled around the means that the head stores. They then go through a
model of how the update moved the features of its own images.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cl_prompts.heads.drift import Drift
from cl_prompts.utils.devices import convert_to_float64

_SAMPLE_COUNT = 1024
_BATCH_SIZE = 64
# The update's images span few directions, so at scale 1 the samples are far easier than real ones.
_DEVIATION_SCALE = 2.0


def sample_features(means: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Draw [classes, samples, width] around `means`, with the within-class spread of `features`."""
    features, labels = features.cpu().double(), labels.cpu()
    deviations = features.clone()
    for label in labels.unique():
        deviations[labels == label] -= features[labels == label].mean(dim=0)
    shape = len(means), max(2, _SAMPLE_COUNT // len(means))
    return means.cpu()[:, None] + _DEVIATION_SCALE * _draw_gaussian(deviations, shape, seed=0)


def simulate_update(samples: Tensor, trained_pairs: Tensor, unseen_pairs: Tensor) -> Tensor:
    """Move `samples` [classes, samples, width] as the update moved its images' features.

    `Drift` leaves alone the directions that the trained images do not span. The unseen images show
    how much of such directions really remains, and how large the error of the whole map is.

    Args:
        trained_pairs, unseen_pairs: Features [2, images, width] before and after the update.
    """
    before, after = convert_to_float64(trained_pairs)
    unseen_before, unseen_after = convert_to_float64(unseen_pairs)
    drift, samples = Drift.fit(before, after), samples.to(before.device)
    unspanned = Drift.fit(before, torch.zeros_like(before)).map_points
    errors, remainders = unseen_after - drift.map_points(unseen_before), unspanned(unseen_before)
    gain = (errors * remainders).sum() / remainders.square().sum().clamp_min(1e-12)
    noise = _draw_gaussian(errors - gain * remainders, samples.shape[:2], seed=1)
    return drift.map_points(samples) + gain * unspanned(samples) + noise


@torch.no_grad()
def compute_accuracy(head: Callable[[Tensor], Tensor], samples: Tensor, classes: Tensor) -> float:
    """Return the accuracy in percent on `samples` [classes, samples, width] of `classes`."""
    batches = samples.flatten(0, 1).float().to(classes.device).split(_BATCH_SIZE)
    predictions = torch.cat([head(batch).argmax(dim=1) for batch in batches])
    return 100 * (predictions.view(len(classes), -1) == classes[:, None]).float().mean().item()


def _draw_gaussian(rows: Tensor, shape: tuple[int, ...], seed: int) -> Tensor:
    """Draw [*shape, width] with zero mean and the second moment of `rows` [count, width]."""
    factor = torch.linalg.qr(rows, mode="r").R / len(rows) ** 0.5
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(*shape, len(factor), generator=generator, dtype=rows.dtype)
    return noise.to(factor.device) @ factor
