"""The evaluation and calibration of a model on a user's labelled directory or table."""

import logging
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cl_prompts.api.predictor import Predictor
from cl_prompts.data.digests import hash_files
from cl_prompts.data.sources import EncodedImage
from cl_prompts.data.update import find_labelled_files
from cl_prompts.heads import Calibration
from cl_prompts.heads.calibration import MIN_KNOWN_SCORE_COUNT
from cl_prompts.reporting.evaluation.scores import Predictions, compute_report
from cl_prompts.utils.console import create_progress_bar, print_status
from cl_prompts.utils.errors import UserError, build_unknown_name_error
from cl_prompts.utils.io import StrPath

log = logging.getLogger(__name__)


class _LabelledFile(NamedTuple):
    path: EncodedImage
    name: str
    label: int | None  # None if the model has no such class
    is_learned: bool


def evaluate_directory(
    predictor: Predictor,
    images: StrPath,
    label: str | None,
    out: StrPath | None,
    batch_size: int | None,
) -> dict[str, Any]:
    """Implement `Classifier.evaluate`."""
    from cl_prompts.reporting.evaluation import page

    page_path = None if out is None else page.resolve_page_path(Path(out).expanduser())
    files = _list_files(predictor, images, label)
    if learned_count := sum(file.is_learned for file in files):
        log.warning("The model has learned %d of these images, so it scores high.", learned_count)
    logits, known_scores = _compute_outputs(predictor, files, batch_size)
    predictions = Predictions(
        class_names=predictor.class_names,
        paths=[file.path for file in files],
        true_names=[file.name for file in files],
        predicted_names=[predictor.class_names[i] for i in logits.argmax(dim=1).tolist()],
        probabilities=predictor.calibrate_logits(logits).amax(dim=1).tolist(),
        known_scores=known_scores.tolist(),
    )
    report = compute_report(predictions, predictor.known_threshold)
    report["learned_images"] = learned_count
    if page_path is not None:
        pixel_max = predictor.metadata.get_preprocessing().pixel_max
        page.write_page(page_path, report, predictions, pixel_max)
        report["page"] = str(page_path)
    return report


def fit_calibration(
    predictor: Predictor, images: StrPath, label: str | None, batch_size: int | None
) -> tuple[Calibration, int]:
    """Return a calibration on the files in `images` that `predictor` lacks, and their count."""
    known_labels = predictor.model.known_classes
    files = _list_files(predictor, images, label)
    files = [file for file in files if file.label in known_labels and not file.is_learned]
    if len(files) < MIN_KNOWN_SCORE_COUNT:
        raise UserError(
            f"Calibration needs {MIN_KNOWN_SCORE_COUNT} images of the model's classes that it has "
            f"not learned. {images} has {len(files)}."
        )
    logits, known_scores = _compute_outputs(predictor.with_test_time(None), files, batch_size)
    calibration = deepcopy(predictor.model.calibration)
    calibration.known_scores = None
    calibration.add_known_scores(known_scores)
    if len(known_labels) > 1:
        calibration.losses.zero_()
        calibration.update(logits, torch.tensor([file.label for file in files]))
    return calibration, len(files)


def _list_files(predictor: Predictor, images: StrPath, label: str | None) -> list[_LabelledFile]:
    """Return the files in `images` or, if it has train/ and test/, those of its test split."""
    root, names = Path(images).expanduser(), predictor.class_names
    train, test = find_labelled_files(root, label, names, quiet=True)
    if test is not None:
        print_status(f"Using the test split of {root}.")
    by_class, labels = test or train, {name: index for index, name in enumerate(names)}
    if unknown_names := sorted(by_class.keys() - labels.keys()):
        hint = build_unknown_name_error("class", unknown_names[0], names)
        if len(unknown_names) == len(by_class):
            raise UserError(f"{root} has no image of the model's classes. {hint}")
        log.warning("The model lacks %d of these classes. %s", len(unknown_names), hint)
    pairs = [(path, name) for name, paths in by_class.items() for path in paths]
    learned_digests = {digest for digest, _ in predictor.learned_images}
    digests = hash_files([path for path, _ in pairs], {})
    return [
        _LabelledFile(path, name, labels.get(name), digest in learned_digests)
        for (path, name), digest in zip(pairs, digests, strict=True)
    ]


def _compute_outputs(
    predictor: Predictor, files: list[_LabelledFile], batch_size: int | None
) -> tuple[Tensor, Tensor]:
    with create_progress_bar(desc="Classifying", total=len(files), delay=2) as bar:
        paths = [file.path for file in files]
        return predictor.compute_outputs(paths, batch_size, on_image=bar.update)
