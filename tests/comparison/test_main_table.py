"""The main table and the plot of time, from stored runs with chosen scores."""

import csv
import json
import re
from pathlib import Path

import pytest

import cl_prompts
from cl_prompts import UserError, recipes
from cl_prompts.data.naming import get_data_name
from cl_prompts.reporting import figures
from tests.cli.test_commands import invoke_cli
from tests.comparison.test_report import SPECIAL_NAME, ParsedPage

TIMING = {"train_images_per_s": 1, "eval_images_per_s": 1, "wall_s": 60, "peak_memory_mb": 1}


def write_runs(strategy, data="a/birds", scenario="folder", overrides=None, timing=None, **scores):
    """Store one run for each entry of the lists in `scores`. `data` determines the data's hash."""
    overrides, parent = overrides or {}, Path("runs", f"{len(list(Path().glob('runs/*'))):02}")
    settings = recipes.resolve_settings(strategy, scenario, overrides).model_dump()
    for seed, values in enumerate(zip(*scores.values(), strict=True)):
        (directory := parent / f"seed-{seed}").mkdir(parents=True)
        common = {"format_version": 2, "strategy": strategy, "scenario": scenario, "seed": seed}
        config = {"run_id": str(directory), "settings": settings, "data_sha256": data}
        config |= {"data_name": Path(data).name} if scenario == "folder" else {}
        results = {"overrides": overrides, "cut_down": False, "evaluated_on": "test"}
        results |= {"timing": TIMING | (timing or {}), "images": {"test": 10000}}
        results |= dict(zip(scores, values, strict=True))
        (directory / "config.json").write_text(json.dumps(common | config))
        (directory / "results.json").write_text(json.dumps(common | results))
    return parent


def read_table(suffix):
    return Path(f"report/main-table.{suffix}").read_text(encoding="utf-8")


def read_markdown_rows():
    rows = [line[2:-2].split(" | ") for line in read_table("md").splitlines() if line[:1] == "|"]
    return [rows[0], *rows[2:]]


def test_best_and_second_are_marked_by_direction_with_ties_in_every_format():
    write_runs("coda", final_accuracy=[80, 82], forgetting=[5, 5])
    write_runs("l2p", final_accuracy=[81.001, 81.001], forgetting=[1, 3])
    write_runs("frozen", final_accuracy=[70, 70], forgetting=[9, 9])
    write_runs("l2p", "a/cars", final_accuracy=[50], forgetting=[-0.001])
    page = cl_prompts.report("runs").read_text(encoding="utf-8")

    missing = ["\N{EN DASH}"] * 2
    titles = "Final accuracy ↑", "Forgetting ↓"
    assert read_markdown_rows() == [
        ["Method", *(f"{data}: {title}" for data in ("birds", "cars") for title in titles)],
        ["coda", "**81.00 ± 1.00**", "<ins>5.00 ± 0.00</ins>", *missing],
        ["l2p", "**81.00 ± 0.00**", "**2.00 ± 1.00**", "50.00", "0.00"],
        ["frozen", "<ins>70.00 ± 0.00</ins>", "9.00 ± 0.00", *missing],
    ]
    assert "over 1 to 2 seeds" in read_table("md")
    latex = read_table("tex")
    assert r" & \multicolumn{2}{c}{birds} & \multicolumn{2}{c}{cars} \\" in latex
    assert r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}" in latex
    assert r"coda & \textbf{\boldmath 81.00 $\pm$ 1.00} & \underline{5.00 $\pm$ 0.00} &" in latex
    assert re.findall("<u>(.*?)</u>", page) == ["5.00 ± 0.00", "70.00 ± 0.00"]
    assert page.count("<strong>") == 3
    rows = list(csv.DictReader(read_table("csv").splitlines()))
    assert [row["birds: Forgetting, rank"] for row in rows] == ["2", "1", "3"]
    assert (rows[1]["birds: Final accuracy"], rows[1]["cars: Seeds"]) == ("81.001", "1")


def test_published_joint_and_unfinished_scores_are_marked():
    cifar = {"scenario": "cifar100-10"}
    write_runs("coda", **cifar, final_accuracy=[80]).joinpath("seed-1").mkdir()
    write_runs("frozen", **cifar, final_accuracy=[70])
    write_runs("joint", **cifar, final_accuracy=[90])
    cl_prompts.report("runs", names={"coda": "CODA"})
    assert read_markdown_rows()[1:] == [
        ["CODA", r"**80.00**\*"],
        ["frozen", "<ins>70.00</ins>"],
        ["joint‡", "90.00"],
        ["CODA† (Smith et al., CVPR 2023)", "86.25"],
    ]
    assert r"$^\dagger$ As published" in read_table("tex")
    assert read_table("csv").splitlines()[-1] == 'CODA,"Smith et al., CVPR 2023",,86.25,'


def test_columns_and_names_come_from_the_command_line_and_stay_text():
    for rate, accuracy in ((0.1, 60), (0.2, 70)):
        write_runs("coda", overrides={"lr": rate}, final_accuracy=[accuracy], forgetting=[1])
    write_runs("coda", "a/cars", overrides={"lr": 0.2}, final_accuracy=[50], forgetting=[2])
    names = {"coda": "C", "coda, lr=0.2": SPECIAL_NAME, "cars": "<i>", "minutes": "T", "bird": "B"}
    options = [word for pair in names.items() for word in ("--name", *pair)]
    result = invoke_cli("report runs --column minutes --column final_accuracy", *options)
    assert "'B' is unused" in result.stderr and "Did you mean birds" in result.stderr
    header, *rows = csv.reader(read_table("csv").splitlines())
    assert [title for title in header if title.startswith("<i>") and "rank" not in title] == [
        f"<i>: {title}" for title in ("Seeds", "T", "Final accuracy")
    ]
    assert [(row[0], row[-2]) for row in rows] == [("C, lr=0.1", ""), (f"'{SPECIAL_NAME}", "50.0")]
    page = ParsedPage("report/index.html")
    assert SPECIAL_NAME in page.text and not page.tags & {"b", "i"}
    assert r"{\textless{}i\textgreater{}}" in read_table("tex") and r"5\%" in read_table("tex")
    assert r"\<i\>: T" in read_table("md") and r"5%\|" in read_table("md")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["forgeting"]}, "Did you mean forgetting"),
        ({"columns": ["novel"]}, "No run has a value for novel"),
        ({"names": {"coda": "l2p"}}, "2 rows of birds have the display name 'l2p'"),
    ],
)
def test_invalid_options_write_nothing(options, message):
    for strategy in ("coda", "l2p"):
        write_runs(strategy, final_accuracy=[1])
    with pytest.raises(UserError, match=message):
        cl_prompts.report("runs", **options)
    assert not Path("report").exists()


def test_data_sets_of_one_name_are_distinguished_by_content_then_settings():
    write_runs("coda", "first/images", accuracy=[1])
    for task_count in (2, 5):
        write_runs("coda", "second/images", overrides={"tasks": task_count}, accuracy=[1])
    cl_prompts.report("runs")
    assert [title.partition(": ")[0] for title in read_markdown_rows()[0][1:]] == [
        "images, data first/",
        "images, data second, tasks=2",
        "images, data second, tasks=5",
    ]


def test_data_name_omits_the_location():
    Path("private/birds").mkdir(parents=True)
    Path("private/birds/labels.csv").touch()
    assert get_data_name("folder", "private/birds/train/..") == "birds"
    assert get_data_name("folder", "private/birds/labels.csv") == "birds/labels.csv"
    assert get_data_name("cifar100", "private") is None


def test_online_runs_need_no_matrix_or_forgetting():
    write_runs("coda", anytime_accuracy=[60, 62], final_accuracy=[50, 50])
    write_runs("l2p", anytime_accuracy=[40, 40], final_accuracy=[55, 55])
    cl_prompts.report("runs")
    assert read_markdown_rows()[1] == ["coda", "**61.00 ± 1.00**", "<ins>50.00 ± 0.00</ins>"]
    assert [path.name for path in Path("report").glob("*.png")] == ["1-folder-time.png"]


@pytest.mark.parametrize(
    ("timing", "seconds", "title"),
    [({"eval_s": 20}, 40, "Training time, s"), ({}, 60, "Training and evaluation time, s")],
)
def test_time_plot_excludes_evaluation_if_it_was_recorded(timing, seconds, title, monkeypatch):
    plot, plotted = figures.plot_score_against_time, []

    def record_figure(*arguments):
        plotted.append(plot(*arguments))
        return plotted[-1]

    monkeypatch.setattr(figures, "plot_score_against_time", record_figure)
    write_runs("coda", timing=timing, final_accuracy=[70, 80])
    cl_prompts.report("runs")
    (axes,) = plotted[0].axes
    assert (axes.lines[0].get_xydata().tolist(), axes.get_xlabel()) == ([[seconds, 75]], title)
