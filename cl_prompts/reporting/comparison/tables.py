"""The tables of a comparison, and their text formats. Every format escapes user-supplied names."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from cl_prompts.reporting.comparison.published import get_published_scores
from cl_prompts.reporting.comparison.runs import Comparison
from cl_prompts.reporting.scores import TITLES, aggregate_seeds
from cl_prompts.utils.console import escape_formula, escape_unprintable


class MeanStd(NamedTuple):
    mean: float
    std: float


Cell = str | int | float | MeanStd | None
Table = list[list[Cell]]  # the first row is the header

DECIMALS = 2
_UNFINISHED = "Unfinished"
_TIMING_KEYS = "train_images_per_s", "eval_images_per_s", "wall_s", "peak_memory_mb"
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # otherwise parsed as an argument of the previous row's line break
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}


def build_scores_table(comparison: Comparison) -> Table:
    """Return one row per variant of `comparison`, then its published scores if comparable."""
    rows: list[dict[str, Cell]] = []
    titles = list(TITLES.values())
    for variant in comparison.variants:
        summary = aggregate_seeds([run.results for run in variant.runs])
        splits = {f"On {name}": score for name, score in summary.pop("split_accuracy", {}).items()}
        scores = {TITLES[key]: score for key, score in summary.items()} | splits
        titles += [title for title in splits if title not in titles]
        rows.append({"Strategy": variant.label, "Seeds": len(variant.runs)})
        if variant.unfinished_seeds:
            rows[-1][_UNFINISHED] = _format_seeds(variant.unfinished_seeds)
        for title, score in scores.items():
            rows[-1][title] = summarize_score(score)
        for source, published in get_published_scores(variant.runs[0]).items():
            name = f"{variant.label}, as published ({source})"
            rows.append({"Strategy": name} | {TITLES[key]: published[key] for key in published})
    for run in comparison.unfinished_runs:
        label = f"{run.config['strategy']}, in {run.directory}"
        rows.append({"Strategy": label, "Seeds": 0, _UNFINISHED: f"seed {run.config['seed']}"})
    titles = ["Strategy", "Seeds", _UNFINISHED, *titles]
    used = [title for title in titles if any(title in row for row in rows)]
    return [list(used), *([row.get(title) for title in used] for row in rows)]


def summarize_score(score: Mapping[str, Any]) -> float | MeanStd:
    """Return a `score` of `aggregate_seeds` as a cell, with no std for one seed."""
    return MeanStd(score["mean"], score["std"]) if len(score["values"]) > 1 else score["mean"]


def build_cost_table(comparison: Comparison) -> Table:
    """Return the throughput, time and memory of each variant of `comparison`, as seed means."""
    rates = ["Training, images/s", "Evaluation, images/s"]
    table: Table = [["Strategy", *rates, "Minutes", "Peak memory, MB", "Trained parameters"]]
    for variant in comparison.variants:
        timings = [run.results["timing"] for run in variant.runs]
        mean = {key: fmean(timing[key] for timing in timings) for key in _TIMING_KEYS}
        speed = mean["train_images_per_s"] or None, mean["eval_images_per_s"], mean["wall_s"] / 60
        trained = variant.runs[0].results.get("parameters", {}).get("trained")
        table.append([variant.label, *speed, round(mean["peak_memory_mb"]), trained])
    if any(variant.unfinished_seeds for variant in comparison.variants):
        cells = [_format_seeds(variant.unfinished_seeds) for variant in comparison.variants]
        table = [[*row, cell] for row, cell in zip(table, [_UNFINISHED, *cells], strict=True)]
    return table


def _format_seeds(seeds: Iterable[int]) -> str:
    return ", ".join(f"seed {seed}" for seed in sorted(seeds))


def format_cells(table: Table) -> list[list[str]]:
    """Return `table` with every cell formatted as a string."""
    return [list(map(format_cell, row)) for row in table]


def escape_markdown(text: str) -> str:
    """Escape the characters of `text` that are markup in Markdown."""
    return re.sub(r"([\\`*_{}\[\]<>|&$~!#:@])", r"\\\1", text)


def escape_latex(text: str) -> str:
    """Escape the characters of `text` that are markup in LaTeX."""
    return text.translate(str.maketrans(_LATEX))


def format_markdown(table: Table) -> str:
    """Format `table` as Markdown."""
    return join_markdown_rows([list(map(escape_markdown, row)) for row in format_cells(table)])


def join_markdown_rows(rows: Sequence[Sequence[str]]) -> str:
    """Return the table of the escaped `rows`, of which the first is the header."""
    alignment = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], alignment, *rows[1:]))


def format_latex(table: Table) -> str:
    """Format `table` as a LaTeX tabular that requires booktabs."""
    titles, *rows = (join_latex_cells(map(escape_latex, row)) for row in format_cells(table))
    return join_latex_lines("r" * (len(table[0]) - 1), [titles, r"\midrule", *rows])


def join_latex_cells(cells: Iterable[str]) -> str:
    """Return the tabular row of the escaped `cells`."""
    return " & ".join(cells) + r" \\"


def join_latex_lines(alignment: str, body: Iterable[str], footer: Iterable[str] = ()) -> str:
    """Return a tabular of `body` and `footer`. `alignment` omits the first column's."""
    start = rf"\begin{{tabular}}{{l{alignment}}}"
    return "\n".join([start, r"\toprule", *body, r"\bottomrule", *footer, r"\end{tabular}", ""])


def format_csv(table: Table) -> str:
    """Format `table` as CSV at full precision, with a separate column for each std."""
    columns: list[Iterable[Cell]] = []
    for title, *cells in zip(*table, strict=True):
        columns.append([title, *(c.mean if isinstance(c, MeanStd) else c for c in cells)])
        if any(isinstance(cell, MeanStd) for cell in cells):
            columns.append([f"{title}, std", *(getattr(cell, "std", None) for cell in cells)])
    buffer = io.StringIO()
    rows: Iterable[Sequence[Cell]] = zip(*columns, strict=True)
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: Cell) -> Cell:
    return escape_formula(cell) if isinstance(cell, str) else cell


def format_cell(cell: Cell) -> str:
    """Format `cell` as printable text, with `DECIMALS` decimals for a float."""
    if isinstance(cell, MeanStd):
        return f"{format_cell(cell.mean)} ± {format_cell(cell.std)}"
    if isinstance(cell, str):
        return escape_unprintable(cell)
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else f"{cell:z.{DECIMALS}f}"
