"""Generation of the report directory."""

import base64
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cl_prompts.recipes import validate_settings
from cl_prompts.reporting import figures
from cl_prompts.reporting.comparison import main_table_formats, tables
from cl_prompts.reporting.comparison.labels import assign_labels
from cl_prompts.reporting.comparison.main_table import build_main_table
from cl_prompts.reporting.comparison.options import ReportOptions
from cl_prompts.reporting.comparison.runs import Comparison, Variant, find_runs, group_runs
from cl_prompts.reporting.console import describe_duplicates
from cl_prompts.reporting.pages import render_page
from cl_prompts.reporting.scores import TITLES, summarize
from cl_prompts.utils.console import escape_unprintable, print_status
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import (
    FORMAT_VERSION,
    StrPath,
    read_versioned_json,
    write_bytes,
    write_json,
)

PAGE = "index.html"
_MANIFEST = ".report.json"  # lists the files that the next report may replace
_FORMATS = {"md": tables.format_markdown, "tex": tables.format_latex, "csv": tables.format_csv}
_MAIN_TABLE = "main-table"
# The first of these that a comparison has is plotted against time.
_PLOTTED_SCORES = "anytime_accuracy", "final_accuracy", "harmonic_mean", "accuracy"


def report(
    runs: Iterable[StrPath] | StrPath,
    out: StrPath = "report",
    *,
    columns: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
) -> Path:
    """Compare the runs below `runs`, write the report to `out`, and return the page's path.

    Args:
        columns: The main table's columns, such as "final_accuracy". The default depends on the
            scenario.
        names: Display names, by strategy, row label, data set label or column.
    """
    options = validate_settings(ReportOptions, {"columns": columns, "names": names or {}})
    roots = [runs] if isinstance(runs, str | Path) else runs
    stored_runs = find_runs(Path(run).expanduser() for run in roots)  # type: ignore[union-attr]
    comparisons = group_runs(stored_runs)
    assign_labels(comparisons, options.names)
    main_table = build_main_table(comparisons, options)
    unfinished = [str(run.directory) for run in stored_runs if not run.results]
    for path in unfinished:
        print_status(f"{path} is not finished, so it is excluded from the means.")
    files = _ReportFiles()
    sections = [_build_section(each, number, files) for number, each in enumerate(comparisons, 1)]
    for suffix, format_table in main_table_formats.FORMATS.items():
        files[f"{_MAIN_TABLE}.{suffix}"] = format_table(main_table).encode()
    files[PAGE] = render_page(
        "comparison/page.html",
        title="clprompts report",
        main_table=main_table,
        main_table_name=_MAIN_TABLE,
        sections=sections,
        unfinished=unfinished,
    )
    files.write(directory := Path(out).expanduser())
    return directory / PAGE


class _ReportFiles(dict[str, bytes]):
    def add_table(self, name: str, table: tables.Table) -> dict[str, Any]:
        self.update(
            {f"{name}.{suffix}": to_text(table).encode() for suffix, to_text in _FORMATS.items()}
        )
        return {"name": name, "rows": tables.format_cells(table)}

    def add_figure(self, name: str, figure: Figure, caption: str) -> dict[str, str]:
        for suffix in ("png", "pdf"):
            figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=150)
            self[f"{name}.{suffix}"] = buffer.getvalue()
            figure.set_layout_engine(None)  # the next format reuses the layout
        png = base64.b64encode(self[f"{name}.png"]).decode()
        return {"name": name, "caption": caption, "png": png}

    def write(self, directory: Path) -> None:
        manifest = directory / _MANIFEST
        previous = read_versioned_json(manifest)["files"] if manifest.exists() else []
        existing = {path.name for path in directory.glob("*")}
        if conflicts := (existing & self.keys()) - set(previous):
            raise UserError(f"{directory / min(conflicts)} is not a report file. Change --out.")
        directory.mkdir(parents=True, exist_ok=True)
        for name in (existing & set(previous)) - self.keys():
            (directory / name).unlink()
        write_json(manifest, {"format_version": FORMAT_VERSION, "files": sorted(self)})
        for name, content in self.items():
            write_bytes(directory / name, content)


def _build_section(comparison: Comparison, number: int, files: _ReportFiles) -> dict[str, Any]:
    name, variants = _format_stem(number, comparison.scenario), comparison.variants
    shared = comparison.get_shared_overrides()
    return {
        "label": comparison.label,
        "evaluated_on": variants[0].runs[0].results["evaluated_on"],
        "cut_down": any(variant.runs[0].results["cut_down"] for variant in variants),
        "shared": ", ".join(f"{key}={value}" for key, value in shared.items()),
        "scores": files.add_table(f"{name}-scores", tables.build_scores_table(comparison)),
        "cost": files.add_table(f"{name}-cost", tables.build_cost_table(comparison)),
        "curves": list(_build_curves(variants, name, files)),
        "time": list(_build_time_plot(variants, name, files)),
        "variants": [
            _build_details(variant, f"{name}-{_format_stem(index, variant.strategy)}", files)
            for index, variant in enumerate(variants, 1)
        ],
    }


def _build_curves(
    variants: list[Variant], name: str, files: _ReportFiles
) -> Iterator[dict[str, str]]:
    accuracy, forgetting = {}, {}
    for variant in variants:
        matrices = [run.results.get("accuracy_matrix", []) for run in variant.runs]
        if (tasks := len(matrices[0])) > 1:
            label = escape_unprintable(variant.label)
            accuracy[label] = [list(map(fmean, matrix)) for matrix in matrices]
        if tasks > 1 and "forgetting" in variant.runs[0].results:
            forgetting[label] = [
                [summarize(matrix[:learned])["forgetting"] for learned in range(2, tasks + 1)]
                for matrix in matrices
            ]
    if accuracy:
        figure = figures.plot_curves(accuracy, "Accuracy")
        yield files.add_figure(f"{name}-accuracy", figure, "Accuracy on the tasks so far")
    if forgetting:
        figure = figures.plot_curves(forgetting, "Forgetting", first=2)
        yield files.add_figure(f"{name}-forgetting", figure, "Forgetting from each task's peak")


def _build_time_plot(
    variants: list[Variant], name: str, files: _ReportFiles
) -> Iterator[dict[str, str]]:
    """Yield the figure of accuracy against time, unless `variants` have no accuracy in common."""
    all_results = [run.results for variant in variants for run in variant.runs]
    score = next((key for key in _PLOTTED_SCORES if all(key in r for r in all_results)), None)
    if score is None:
        return
    has_evaluation_time = all("eval_s" in results["timing"] for results in all_results)

    def get_point(results: Mapping[str, Any]) -> tuple[float, float]:
        timing = results["timing"]
        return timing["wall_s"] - (timing["eval_s"] if has_evaluation_time else 0), results[score]

    series = {
        escape_unprintable(variant.label): [get_point(run.results) for run in variant.runs]
        for variant in variants
    }
    time_title = "Training time" if has_evaluation_time else "Training and evaluation time"
    figure = figures.plot_score_against_time(series, time_title, TITLES[score])
    yield files.add_figure(f"{name}-time", figure, f"{TITLES[score]} against {time_title.lower()}")


def _build_details(variant: Variant, name: str, files: _ReportFiles) -> dict[str, Any]:
    first, entries = variant.runs[0], []
    matrices = [run.results.get("accuracy_matrix", []) for run in variant.runs]
    if len(matrices[0]) > 1:
        mean = [np.mean(rows, axis=0).tolist() for rows in zip(*matrices, strict=True)]
        figure = figures.plot_accuracy_matrix(mean)
        entries.append(files.add_figure(f"{name}-matrix", figure, "Accuracy matrix"))
    if usage := first.results.get("component_use"):  # components differ between seeds
        caption = f"Component use, seed {first.config['seed']}"
        figure = figures.plot_component_usage(usage)
        entries.append(files.add_figure(f"{name}-components", figure, caption))
    return {
        "label": variant.label,
        "figures": entries,
        "duplicates": describe_duplicates(first.results.get("duplicates", {})),
        "seeds": [run.config["seed"] for run in variant.runs],
        "task_classes": first.results.get("task_classes", []),
        "settings": json.dumps(first.config["settings"], indent=1, ensure_ascii=False),
    }


def _format_stem(number: int, name: str) -> str:
    return f"{number}-{re.sub(r'[^A-Za-z0-9+-]+', '_', name)[:40]}"
