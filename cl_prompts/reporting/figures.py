"""Figures of results, drawn without a GUI backend or pyplot's global state."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_prompts.reporting.scores import Matrix

_MAX_ANNOTATED_TASKS = 10  # above this, the values do not fit in the cells
_MAX_LINEAR_TIME_RATIO = 20
_COLOURS = [colormaps["tab10"](index) for index in range(10)]
_MARKERS = "os^Dv"


def plot_curves(
    series: Mapping[str, Sequence[Sequence[float]]], title: str, first: int = 1
) -> Figure:
    """Plot mean ± std of each [seeds, tasks] entry of `series`, starting at task `first`."""
    figure, axes = _create_figure("Tasks learned", f"{title}, %", width=6.4)
    lines = []
    for index, seeds in enumerate(series.values()):
        mean, std = np.mean(seeds, axis=0), np.std(seeds, axis=0)
        tasks, style = first + np.arange(len(mean)), _get_style(index)
        lines += axes.plot(tasks, mean, markersize=4, **style)
        axes.fill_between(tasks, mean - std, mean + std, color=style["color"], alpha=0.15, lw=0)
    _add_grid_and_legend(axes, lines, list(series))
    return figure


def plot_score_against_time(
    series: Mapping[str, Sequence[tuple[float, float]]], time_title: str, score_title: str
) -> Figure:
    """Plot mean ± std of each entry of `series`, which has (seconds, score) for each seed."""
    figure, axes = _create_figure(f"{time_title}, s", f"{score_title}, %", width=6.4)
    markers = []
    for index, seeds in enumerate(series.values()):
        (seconds, score), (seconds_std, score_std) = np.mean(seeds, axis=0), np.std(seeds, axis=0)
        bars = axes.errorbar(seconds, score, score_std, seconds_std, lw=1, **_get_style(index))
        markers.append(bars.lines[0])
    shortest, longest = axes.dataLim.intervalx
    if shortest > 0 and longest > _MAX_LINEAR_TIME_RATIO * shortest:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.05 * longest)
    _add_grid_and_legend(axes, markers, list(series))
    return figure


def _get_style(index: int) -> dict[str, Any]:
    cycle, colour_index = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour_index], "marker": _MARKERS[cycle % len(_MARKERS)]}


def _add_grid_and_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    axes.grid(alpha=0.3)
    legend = axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in (*legend.get_texts(), axes.yaxis.label):
        text.set_parse_math(False)  # a name may contain "$"


def plot_accuracy_matrix(matrix: Matrix) -> Figure:
    """Plot the accuracy `matrix` as a heat map."""
    values = np.array(list(zip_longest(*matrix, fillvalue=np.nan))).T
    figure, axes = _plot_heat_map(values, "Tested on task", "After task", "Accuracy, %", vmax=100)
    if values.shape[1] <= _MAX_ANNOTATED_TASKS:
        for (row, column), value in np.ndenumerate(values):
            if not np.isnan(value):
                colour = "black" if value > 55 else "white"
                alignment = {"ha": "center", "va": "center"}
                axes.text(column + 1, row + 1, f"{value:.0f}", alignment, color=colour, size=8)
    return figure


def plot_component_usage(usage: Matrix) -> Figure:
    """Plot `usage` [tasks, components], in percent of the router weights, as a heat map."""
    values = np.array(list(zip_longest(*usage, fillvalue=0))).T
    return _plot_heat_map(values, "Component", "Test images of task", "Router weight, %")[0]


def _plot_heat_map(
    values: np.ndarray, x_label: str, y_label: str, legend: str, vmax: float | None = None
) -> tuple[Figure, Axes]:
    figure, axes = _create_figure(x_label, y_label, width=4.8)
    rows, columns = values.shape
    extent = 0.5, columns + 0.5, rows + 0.5, 0.5
    image = axes.imshow(
        values, vmin=0, vmax=vmax, extent=extent, aspect="auto", interpolation="none"
    )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, label=legend)
    return figure, axes


def _create_figure(x_label: str, y_label: str, width: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
