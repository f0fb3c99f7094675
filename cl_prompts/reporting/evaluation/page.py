"""The page of `evaluate --out`: one HTML file with no script and no external resource."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cl_prompts.data.images import read_image
from cl_prompts.reporting.evaluation import tables
from cl_prompts.reporting.evaluation.scores import Predictions
from cl_prompts.reporting.pages import render_page
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import write_bytes

_TITLE = "clprompts evaluation"  # identifies a page that may be replaced
_MAX_MATRIX_SIZE = 100
_MAX_MISTAKE_COUNT = 48
_THUMBNAIL_SIZE = 224, 224


def resolve_page_path(out: Path) -> Path:
    """Return `out` if it names an HTML file, and otherwise the index.html in that directory.

    Raises:
        UserError: If a file other than an evaluation page would be overwritten.
    """
    path = out if out.suffix.lower() in (".html", ".htm") else out / "index.html"
    if path.parent.is_file():
        raise UserError(f"{path.parent} is a file. Give --out a directory or FILE.html.")
    if path.exists() and f"<title>{_TITLE}</title>".encode() not in path.read_bytes():
        raise UserError(f"{path} exists and is not an evaluation page. Change --out.")
    return path


def write_page(
    path: Path, report: Mapping[str, Any], predictions: Predictions, pixel_max: float | None
) -> None:
    """Write `report` and the mistakes in `predictions` to `path`. `pixel_max` reads the images."""
    pairs = predictions.count_pairs()
    html = render_page(
        "evaluation/page.html",
        title=_TITLE,
        summary=tables.build_summary_table(report),
        classes=tables.build_class_table(report),
        confusions=tables.build_confusion_table(report),
        matrix_classes=_select_matrix_classes(report["classes"], pairs),
        pairs=pairs,
        mistakes=list(_build_mistakes(predictions, pixel_max)),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, html)


def _select_matrix_classes(
    classes: list[dict[str, Any]], pairs: Counter[tuple[str, str]]
) -> list[dict[str, Any]]:
    """Return the `classes` in the most mistakes, in their order, if the matrix cannot hold all."""
    error_counts = Counter(dict.fromkeys((each["name"] for each in classes), 0))
    for (true_name, predicted_name), count in pairs.items():
        if true_name != predicted_name:
            error_counts.update({true_name: count, predicted_name: count})
    selected = dict(error_counts.most_common(_MAX_MATRIX_SIZE))
    return [each for each in classes if each["name"] in selected]


def _build_mistakes(predictions: Predictions, pixel_max: float | None) -> Iterator[dict[str, Any]]:
    """Yield the wrong predictions with the highest probabilities."""
    true_names, predicted_names = predictions.true_names, predictions.predicted_names
    indices = [i for i in predictions.list_known_indices() if true_names[i] != predicted_names[i]]
    indices.sort(key=predictions.probabilities.__getitem__, reverse=True)
    for index in indices[:_MAX_MISTAKE_COUNT]:
        image = read_image(predictions.paths[index], pixel_max, min_side=2 * max(_THUMBNAIL_SIZE))
        buffer = io.BytesIO()
        image.thumbnail(_THUMBNAIL_SIZE)
        image.info.clear()  # a JPEG comment would be copied
        image.save(buffer, "JPEG", quality=85)
        yield {
            "jpeg": base64.b64encode(buffer.getvalue()).decode(),
            "path": str(predictions.paths[index]),
            "true_name": true_names[index],
            "predicted_name": predicted_names[index],
            "probability": predictions.probabilities[index],
        }
