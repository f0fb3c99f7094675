"""The output of `predict`, as text, JSON and CSV. Imports no torch."""

import csv
import io
import json
from typing import NamedTuple

from cl_prompts.utils.console import escape_formula, escape_unprintable


class Ranking(NamedTuple):
    """The prediction for one file."""

    path: str
    label: str  # the first of `top`, or "unknown"
    known_score: float
    top: list[tuple[str, float]]  # (class name, probability), in descending probability


def format_text_row(ranking: Ranking) -> str:
    """Format `ranking` as escaped, tab-separated fields."""
    pairs = [(ranking.label, ranking.top[0][1]), *ranking.top[1:]]
    fields = [ranking.path, *(field for name, score in pairs for field in (name, f"{score:.3f}"))]
    return "\t".join(map(escape_unprintable, fields))


def format_json_row(ranking: Ranking, includes_top: bool) -> str:
    """Format `ranking` as one JSON object, with the list `top` if `includes_top`."""
    row = {
        "path": ranking.path,
        "label": ranking.label,
        "probability": ranking.top[0][1],
        "known_score": ranking.known_score,
    }
    top = [{"label": name, "probability": score} for name, score in ranking.top]
    return json.dumps(row | ({"top": top} if includes_top else {}))


def format_csv_header(top_k: int) -> str:
    """Return the CSV header for rankings of `top_k` classes."""
    later = (f"{key}_{rank}" for rank in range(2, top_k + 1) for key in ("label", "probability"))
    return ",".join(["path", "label", "probability", "known_score", *later])


def format_csv_row(ranking: Ranking) -> str:
    """Format `ranking` as one CSV line, in which no text is a spreadsheet formula."""
    first = ranking.path, ranking.label, ranking.top[0][1], ranking.known_score
    cells = [*first, *(cell for pair in ranking.top[1:] for cell in pair)]
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="")
    writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return buffer.getvalue()
