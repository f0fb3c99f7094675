"""The tables of an evaluation report, which the console and the page share."""

from collections.abc import Mapping
from typing import Any

from cl_prompts.reporting.console import format_columns
from cl_prompts.utils.console import escape_unprintable

Table = list[tuple[str, ...]]

_SUMMARY_TITLES = {
    "images": "Images",
    "accuracy": "Accuracy",
    "class_accuracy": "Accuracy averaged over classes",
    "mean_probability": "Mean probability of the prediction",
    "calibration_error": "Expected calibration error",
    "learned_images": "Images that the model has learned",
    "known_accepted": "Accepted by --unknown",
    "unknown_images": "Images of other classes",
    "unknown_rejected": "Of those, rejected by --unknown",
    "known_auroc": "AUROC of the known score",
}


def build_summary_table(report: Mapping[str, Any]) -> Table:
    """Return the overall scores of `report`, without a header and without counts of 0."""
    return [
        (title, _format_number(value))
        for key, title in _SUMMARY_TITLES.items()
        if isinstance(value := report.get(key), float) or value
    ]


def build_class_table(report: Mapping[str, Any]) -> Table:
    """Return the scores of each class in `report`, with a header."""
    keys = "images", "precision", "recall"
    return [("Class", *map(str.title, keys))] + [
        (escape_unprintable(each["name"]), *(_format_number(each[key]) for key in keys))
        for each in report["classes"]
    ]


def build_confusion_table(report: Mapping[str, Any]) -> Table:
    """Return the most confused pairs in `report` with a header, or no row if there is none."""
    rows: Table = [
        (*map(escape_unprintable, (each["label"], each["predicted"])), f"{each['images']:,}")
        for each in report["confusions"]
    ]
    return [("True class", "Predicted as", "Images"), *rows] if rows else []


def format_report(report: Mapping[str, Any]) -> str:
    """Format the `report` of `evaluate` as text, with the overall scores last."""
    builders = build_class_table, build_confusion_table, build_summary_table
    sections = [format_columns(table) for build in builders if (table := build(report))]
    if "page" in report:
        sections.append(f"Wrote {escape_unprintable(report['page'])}")
    return "\n\n".join(sections)


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%" if isinstance(value, float) else f"{value:,}"
