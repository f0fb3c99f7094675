"""A model's description as text. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from cl_prompts.reporting.console import format_columns, format_count
from cl_prompts.utils.console import escape_unprintable

_MAX_NAMES = 5  # in one entry of the history


def format_description(description: Mapping[str, Any]) -> str:
    """Format the result of `cl_prompts.describe`."""
    classes, threshold = description["classes"], description["known_threshold"]
    facts = [
        f"{description['strategy']} with the {description['head']} head, "
        f"{format_count(len(classes), 'class', 'classes')}, "
        f"{description['size_bytes'] / 1e6:.2f} MB without the frozen backbone",
        f"Backbone: {description['backbone']} at {description['image_size']} px, "
        f"in {description['precision']}",
        f"Known threshold: {'not set' if threshold is None else format(threshold, '.4g')}",
    ]
    rows = [
        (escape_unprintable(each["name"]), "-" if each["images"] is None else f"{each['images']:,}")
        for each in classes
    ]
    history = [
        f"{number}. {format_history_entry(entry)}"
        for number, entry in enumerate(description["history"], 1)
    ]
    if description["can_undo"]:
        history.append("`undo` restores the previous version.")
    sections = [
        "\n".join(map(escape_unprintable, facts)),
        format_columns([("Class", "Images"), *rows]),
        "\n".join(history),
    ]
    return "\n\n".join(filter(None, sections))


def format_history_entry(entry: Mapping[str, Any]) -> str:
    """Format one `entry` of a model's history as a line."""
    names = [repr(name) for name in entry["classes"]]
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES:] = [f"and {len(names) - _MAX_NAMES} more"]
    separator = {"rename": " to ", "merge": " into "}.get(entry["action"], ", ")
    notes = [] if entry["images"] is None else [format_count(entry["images"], "image")]
    notes += ["head only"] if entry["adapted"] is False else []
    parts = [entry["time"], entry["action"], separator.join(names)]
    parts += [f"({', '.join(notes)})"] if notes else []
    return escape_unprintable(" ".join(filter(None, parts)))
