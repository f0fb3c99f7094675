"""Streaming top-k predictions for image files."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from cl_prompts.api.predictor import UNKNOWN_LABEL, Predictor
from cl_prompts.reporting.predictions import Ranking
from cl_prompts.utils.errors import UserError

log = logging.getLogger(__name__)


def rank_classes(
    predictor: Predictor,
    files: Sequence[Path],
    top_k: int,
    batch_size: int | None,
    threshold: float | None,
) -> Iterator[Ranking | UserError]:
    """Yield the `top_k` classes of each of `files`, or its error if it is unreadable.

    The label is "unknown" if the known score is below `threshold`.
    """
    names, model = predictor.class_names, predictor.model
    # The text head uses CLIP's pretrained temperature.
    if not (model.calibration.is_fitted or model.head.reads_class_names):
        log.warning("This model had no images to calibrate on. Its probabilities are uncalibrated.")
    rows = predictor.iterate_rows(files, batch_size, with_known_scores=True)
    for path, row in zip(files, rows, strict=True):
        if isinstance(row, UserError):
            yield row
            continue
        logits, known_score = row[:-1], float(row[-1])
        labels = logits.topk(min(top_k, len(names))).indices  # tiny probabilities would tie at 0
        probabilities = predictor.calibrate_logits(logits[None])[0, labels].tolist()
        top = [(names[i], p) for i, p in zip(labels.tolist(), probabilities, strict=True)]
        is_known = threshold is None or known_score >= threshold
        yield Ranking(str(path), top[0][0] if is_known else UNKNOWN_LABEL, known_score, top)
