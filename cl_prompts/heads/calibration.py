"""The temperature and the known threshold, fitted incrementally on held-out images."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cl_prompts.utils.devices import convert_to_float64

# Wide enough for cosines and for Gaussian log-likelihoods. Stored losses are in this order.
TEMPERATURES = torch.logspace(-3, 6, 181, dtype=torch.float64)
_MAX_ELEMENTS = 2**20
# The known threshold rejects one in this many known images.
_REJECTION_PERIOD = 20
MIN_KNOWN_SCORE_COUNT = _REJECTION_PERIOD - 1


def compute_known_threshold(scores: Tensor) -> float | None:
    """Return the threshold that keeps 95% of new images like those with known `scores` [images].

    This is the split conformal quantile, or None below `MIN_KNOWN_SCORE_COUNT` images.
    """
    rank = (len(scores) + 1) // _REJECTION_PERIOD
    return float(scores.cpu().kthvalue(rank).values) if rank else None


class Calibration(nn.Module):
    """Sums held-out images' cross-entropy at each of `TEMPERATURES`, and keeps their scores."""

    losses: Tensor  # [temperatures]
    doubt: Tensor  # [temperatures], the smoothing loss of one synthetic misclassification
    known_scores: Tensor | None  # [held-out images], sorted

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("losses", torch.zeros(len(TEMPERATURES)))
        self.register_buffer("doubt", torch.zeros(len(TEMPERATURES)))
        self.register_buffer("known_scores", None)
        self.register_load_state_dict_pre_hook(_resize_known_scores)

    @property
    def known_threshold(self) -> float | None:
        """The known score below which an image is unknown, or None if too few were held out."""
        return None if self.known_scores is None else compute_known_threshold(self.known_scores)

    def add_known_scores(self, scores: Tensor) -> None:
        """Add the known `scores` [images] of held-out images of learned classes."""
        earlier = [] if self.known_scores is None else [self.known_scores]
        self.known_scores = torch.cat([*earlier, scores.to(self.losses)]).sort().values

    @property
    def is_fitted(self) -> bool:
        return bool(self.losses.any())

    @property
    def temperature(self) -> float:
        """The divisor of the logits that minimizes the held-out loss plus the smoothing loss.

        The latter prevents overconfidence after a few correct predictions.
        """
        objective = self.losses + self.doubt
        return float(TEMPERATURES[int(objective.argmin())]) if objective.any() else 1.0

    def fit_fallback(self, logits: Tensor, labels: Tensor) -> None:
        """Set the temperature from training images' `logits` and `labels`, until the next `update`.

        New images have smaller margins than training images, so their probabilities are low.
        """
        self.update(logits, labels)
        self.doubt += self.losses
        self.losses.zero_()

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """Add `logits` [images, classes] of two or more classes, with their `labels` [images]."""
        logits = convert_to_float64(logits)
        targets = torch.stack(
            [labels.to(logits.device), logits.topk(2, dim=1).indices[:, 1]], dim=1
        )
        temperatures = TEMPERATURES.to(logits.device)
        batches = temperatures[:, None, None].split(max(1, _MAX_ELEMENTS // logits.numel()))
        # Of each label and each runner-up: [temperatures, images, 2].
        losses = -torch.cat(
            [(logits / t).log_softmax(2).take_along_dim(targets[None], 2) for t in batches]
        )
        self.losses += losses[..., 0].sum(dim=1).to(self.losses)
        self.doubt.copy_(losses[..., 1].mean(dim=1).float())


def _resize_known_scores(
    calibration: Calibration, state: Mapping[str, Tensor], prefix: str, *hook_arguments: object
) -> None:
    stored = state.get(f"{prefix}known_scores")
    calibration.known_scores = (
        None if stored is None else calibration.losses.new_empty(stored.numel())
    )
