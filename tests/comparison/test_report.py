import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from statistics import fmean, pstdev

import pytest

import cl_prompts
from cl_prompts import UserError, recipes
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.reporting.comparison import published, tables
from cl_prompts.reporting.comparison.labels import assign_labels
from cl_prompts.reporting.comparison.runs import Run, find_comparisons
from tests.builders import get_small_settings, read_files
from tests.cli.test_commands import invoke_cli
from tests.storage.test_stored import STORED

pytestmark = pytest.mark.xdist_group("report")  # build `runs` on one worker only

SPECIAL_NAME = "=<b>_a&b $x^$ 5%|"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key == "src"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(backbone, tmp_path_factory):
    """`coda` with two seeds, `coda` with another `lr`, and a recipe with special characters."""
    root = tmp_path_factory.mktemp("runs")
    write_synthetic_images(root / "photos", 5, ["red", "blue", "green", "pink"])
    (root / "photos/pink").rename(root / "photos/<script>")
    (root / f"{SPECIAL_NAME}.toml").write_text('extends = "frozen"')
    settings = get_small_settings(backbone, data=root / "photos", head="linear", tasks=2)
    cl_prompts.run_seeds("coda", "folder", seeds=[0, 1], out=root / "all/coda", **settings)
    cl_prompts.run("coda", "folder", out=root / "all/faster", lr=0.1, **settings)
    cl_prompts.run(root / f"{SPECIAL_NAME}.toml", "folder", out=root / "all/odd", **settings)
    return root / "all"


def test_page_is_self_contained_and_tables_match_run_scores(runs):
    shutil.copytree(runs / "coda/seed-0", "copy")
    assert invoke_cli("report", runs, runs / "coda", "copy").stdout == "report/index.html\n"
    rows = list(csv.DictReader(Path("report/1-folder-scores.csv").read_text().splitlines()))
    assert [row["Strategy"] for row in rows] == [
        "coda, lr=0.001",
        "coda, lr=0.1",
        f"'{SPECIAL_NAME}",
    ]
    scores = [json.loads(p.read_text())["final_accuracy"] for p in runs.glob("coda/*/results.json")]
    assert rows[0]["Seeds"] == "2"
    assert float(rows[0]["Final accuracy"]) == pytest.approx(fmean(scores))
    assert float(rows[0]["Final accuracy, std"]) == pytest.approx(pstdev(scores))

    page = ParsedPage("report/index.html")
    assert f"{fmean(scores):.2f} ± {pstdev(scores):.2f}" in page.text
    assert SPECIAL_NAME in page.text and "<script>" in page.text
    assert not page.tags & {"b", "script", "link"}
    assert len(page.sources) == 2 + 1 + 3 + 2  # curves, time, matrices, component use
    assert all(source.startswith("data:image/png") for source in page.sources)
    assert Path("report/1-folder-accuracy.pdf").read_bytes().startswith(b"%PDF")


def test_names_are_escaped_in_every_table_format():
    table = [["Strategy", "Score"], [SPECIAL_NAME + "\n", -1.5]]
    latex = r"=\textless{}b\textgreater{}\_a\&b \$x\textasciicircum{}\$ 5\%\textbar{}"
    assert latex + r"\textbackslash{}n & -1.50 \\" in tables.format_latex(table)
    assert r"| =\<b\>\_a\&b \$x^\$ 5%\|\\n | -1.50 |" in tables.format_markdown(table)
    assert tables.format_csv(table).splitlines()[1] == f"'{SPECIAL_NAME}\\n,-1.5"


def test_report_overwrites_only_report_files(runs):
    cl_prompts.report(runs / "faster")
    Path("report/notes.txt").write_text("user")
    cl_prompts.report(runs / "odd")
    assert Path("report/notes.txt").exists() and not list(Path("report").glob("*coda*"))
    Path("site").mkdir()
    Path("site/index.html").write_text("user")
    with pytest.raises(UserError, match=r"index\.html is not a report file"):
        cl_prompts.report(runs / "odd", "site")
    assert read_files(Path("site")) == {Path("site/index.html"): b"user"}


def test_different_data_gets_new_table_and_repeated_seed_gets_new_row(runs):
    for name, change in (("again", {}), ("elsewhere", {"data_sha256": "0"}), ("stopped", {})):
        config = Path(shutil.copytree(runs / "faster", name), "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | change | {"run_id": name}))
    Path("stopped/results.json").unlink()
    same, other = find_comparisons([runs / "faster", Path()])
    assign_labels([same, other], {})
    assert [variant.label for variant in same.variants][1] == "coda, in again"
    assert (len(same.variants), len(other.variants)) == (2, 1)
    assert [run.directory.name for run in same.unfinished_runs] == ["stopped"]
    assert "holds no finished run" in invoke_cli("report stopped").stderr


def test_unfinished_seeds_are_on_the_page_and_in_the_tables(runs):
    shutil.copytree(runs / "coda", "partial")
    Path("partial/seed-1/results.json").unlink()
    Path("partial/seed-2").mkdir()
    page = ParsedPage(cl_prompts.report("partial"))
    assert "partial/seed-1, partial/seed-2" in page.text
    for table in ("scores", "cost"):
        (row,) = csv.DictReader(Path(f"report/1-folder-{table}.csv").read_text().splitlines())
        assert row["Unfinished"] == "seed 1, seed 2"


def test_runs_of_earlier_releases_are_reported():
    assert "Final accuracy" in ParsedPage(cl_prompts.report(STORED)).text


def get_published_scores(strategy="coda", scenario="cifar100-10", test_images=10000, **overrides):
    settings = recipes.resolve_settings(strategy, scenario, overrides).model_dump()
    results = {"strategy": strategy, "scenario": scenario, "images": {"test": test_images}}
    return published.get_published_scores(Run(Path(), {"settings": settings}, results))


def test_published_score_requires_the_exact_protocol():
    expected = {"Smith et al., CVPR 2023": {"final_accuracy": 86.25}}
    assert get_published_scores(precision="bf16", micro_batch=4) == expected
    for change in ({"epochs": 5}, {"head": "lda"}, {"fast": True}, {"test_images": 2000}):
        assert not get_published_scores(**change)
    (scores,) = get_published_scores("maple", "eurosat-base-to-novel", 8100).values()
    assert scores["novel"] == 73.23


def test_every_published_score_is_reachable_under_its_source():
    for table in published._PUBLISHED["tables"]:
        for strategy, scores in table["scores"].items():
            for scenario in scores:
                dataset = recipes.read_recipe("scenario", scenario)["dataset"]
                image_count = published._PUBLISHED["test_images"][dataset]
                assert table["source"] in get_published_scores(strategy, scenario, image_count)
