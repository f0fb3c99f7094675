"""The benchmarks run and compute the documented quantities. No timing is asserted."""

import sys
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import cl_prompts
from benchmarks import (
    accuracy,
    bongard,
    maple,
    merged,
    modern,
    plain,
    speed,
    staleness,
    suite,
    tpt,
    unknown,
    visits,
)
from cl_prompts.backbones import load_backbone
from cl_prompts.data.datasets.bongard import read_bongard
from cl_prompts.heads import Head
from cl_prompts.heads.class_words import validate_descriptive_names
from cl_prompts.laws.synthetic_images import COLOURS, write_synthetic_images
from cl_prompts.model import PromptedClassifier
from tests.builders import SIZE, allow_small_tasks, draw_images, get_small_settings


@pytest.mark.parametrize(
    "name", ["coda", "coda-plus", "l2p", "dualprompt", "vpt-shallow", "vpt-deep"]
)
def test_baseline_logits_match_the_model(name, backbone):
    baseline, _ = plain.build(name, backbone, 4)
    for parameter in baseline.prompts.parameters():  # some start at zero
        parameter.data += torch.randn_like(parameter) / 10
    tower = load_backbone(backbone, device="cpu", precision="fp32")
    model = PromptedClassifier(tower, baseline.prompts.cpu(), Head(tower.width), None).eval()
    features, _ = model.encode(draw_images(3))
    assert_close(baseline(draw_images(3)), baseline.head(features))


def test_run_evaluation_rate_weights_10_first_and_45_repeated_passes():
    timing = {"train": 8, "evaluate": 2, "evaluate again": 1, "memory": 5}
    assert speed.summarize_rounds([timing], 16) == pytest.approx([2, 8, 16, 16 * 55 / 65, 5])
    assert speed.summarize_rounds([{"train": 8, "memory": 5}], 16) == [2, 5]


def test_speed_prints_a_row_for_each_implementation(backbone, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    if sys.platform == "linux" and not torch.cuda.is_available():  # forked workers import nothing
        monkeypatch.setattr(speed, "get_context", lambda method: get_context("fork"))
    command = f"l2p --backbone {backbone} --image-size {SIZE} --rounds 1 --device cpu"
    stdout = CliRunner().invoke(speed.main, command.split(), catch_exceptions=False).stdout
    names = [row.split("  ")[0] for row in stdout.splitlines()[2:]]
    assert names == ["plain", "plain, tuned", "clprompts", "clprompts --fast"]


def test_merged_models_run_the_operations_of_the_plain_tower(backbone):
    tower, images = load_backbone(backbone, device="cpu", precision="fp32"), draw_images(2)

    def count_operations(function):
        function(images)  # the first pass merges
        with FlopCounterMode(display=False) as counter:
            function(images)
        return counter.get_total_flops()

    expected = count_operations(lambda images: tower(tower.embed_tokens(images)))
    models = merged.train_models(tower, 6)
    assert [len(model.task_classes) for model in models] == [1, 6]
    assert [count_operations(model.encode) for model in models] == [expected, expected]


def test_modern_accuracies_equal_the_last_row_of_a_run(backbone, image_directory):
    settings = get_small_settings(backbone, epochs=1, head="linear", data=image_directory)
    expected = cl_prompts.run("coda", "folder", **settings)["accuracy_matrix"][-1]
    assert modern.measure_accuracies("coda", "folder", **settings) == pytest.approx(expected)
    assert len(set(expected)) > 1


@pytest.mark.parametrize("name", ["dualprompt", "vpt-deep", "joint"])
def test_linear_column_equals_a_run_with_the_linear_head(name, backbone, image_directory):
    arguments = get_small_settings(backbone, epochs=1, data=image_directory)
    row = accuracy.measure_heads(name, "folder", Path("table"), **arguments)
    linear = cl_prompts.run(name, "folder", head="linear", **arguments)
    assert row["linear"] == pytest.approx(linear["final_accuracy"])
    assert row["linear"] != row["lda"]


def test_only_statistics_from_before_the_last_task_are_stale(backbone, image_directory):
    def measure_staleness(name):
        settings = get_small_settings(backbone, **allow_small_tasks(name))
        return staleness.measure_staleness(name, "folder", image_directory, **settings)

    frozen, tuned = map(measure_staleness, ("frozen", "coda-plus"))
    assert frozen["stored"] == pytest.approx(frozen["fresh"], abs=1e-4)
    assert [error > 0.01 for error in tuned["stored"][1:]] == [True, True, False]
    assert tuned["corrected"][1] != tuned["stored"][1]


def test_visits_reports_each_update(backbone):
    for split, count in (("train", 32), ("test", 1)):
        write_synthetic_images(Path("data", split), count, list(COLOURS)[:5], seed=count)
    command = f"data --visits 2 --set backbone={backbone}"
    stdout = CliRunner().invoke(visits.main, command.split(), catch_exceptions=False).stdout
    rows = [row.strip("| ").split(" | ") for row in stdout.splitlines()[2:]]
    assert [(row[0], row[1], row[3], row[-1]) for row in rows] == [
        ("1", "80", "5", "100.0"),
        ("2", "80", "5", "100.0"),
    ]


def test_maple_is_timed_against_its_baseline(clip):
    command = f"--classes 5 --rounds 1 --set backbone={clip} --set prompt_depth=2 --set device=cpu"
    stdout = CliRunner().invoke(maple.main, command.split(), catch_exceptions=False).stdout
    assert [row.partition(":")[0] for row in stdout.splitlines()[:2]] == [
        "clprompts",
        "plain, fp32",
    ]


def test_tpt_is_timed_against_its_baseline(clip):
    command = f"--classes 5 --rounds 1 --set backbone={clip} --set views=4 --set device=cpu"
    stdout = CliRunner().invoke(tpt.main, command.split(), catch_exceptions=False).stdout
    names = [row.partition(":")[0] for row in stdout.splitlines()[:3]]
    assert names == ["clprompts", "views without tuning", "plain, fp32"]


def test_bongard_problem_has_one_positive_and_seven_negative_classes():
    write_synthetic_images(Path("images"), 7)
    write_synthetic_images(Path("more"), 7, ["red"]).joinpath("red").rename("images/scarlet")
    CliRunner().invoke(bongard.main, ["images", ".", "--problems", "3"], catch_exceptions=False)
    for problems in read_bongard(Path(), False).read_splits("test").values():
        for problem in problems:
            first, second = ({path.parent.name for path in side} for side in problem.sides)
            assert (first, len(second - first)) == ({problem.concept}, 7)


def test_suite_prints_a_row_for_each_job(backbone, clip, image_directory, monkeypatch):
    monkeypatch.setattr(suite, "LARGE", (64, 48))
    monkeypatch.setattr(suite, "MEDIUM", (32, 24))
    monkeypatch.setattr(suite, "measure_peak_flops", lambda *arguments: 1e9)
    command = f"{image_directory} --backbone {backbone} --clip {clip} --no-cli --part classifier"
    rows = (
        CliRunner().invoke(suite.main, command.split(), catch_exceptions=False).stdout.splitlines()
    )
    assert [row[:20].strip() for row in rows[1:]] == [
        *("learn", "learn, 12 MP", "predict 1", "predict 1,000")
    ]
    assert rows[-1].endswith("x plain timm")


def test_suite_images_have_class_names_that_clip_accepts(backbone, clip, image_directory):
    sources = sorted(image_directory.glob("test/*/*.png"))
    benchmarks = suite.Suite(sources, Path("root"), {}, backbone, clip, times_cli=False)
    directory = benchmarks.write_images(3, 1, suite.SMALL)
    validate_descriptive_names([path.name for path in directory.iterdir()])


def test_flop_count_matches_torch():
    layers = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3).requires_grad_(False))
    with suite.count_flops() as counts, FlopCounterMode(display=False) as reference:
        layers(torch.ones(11, 5, requires_grad=True)).sum().backward()
    assert sum(counts) == reference.get_total_flops()


def test_unknown_benchmark_withholds_a_quarter_of_the_classes(backbone):
    for seed, split in enumerate(("train", "val", "test")):
        root = write_synthetic_images(Path("grocery", split), 4, list(COLOURS)[:4], seed)
        rows = (f"{path.relative_to('grocery')}, 0, 0\n" for path in root.glob("*/*"))
        Path(f"grocery/{split}.txt").write_text("".join(rows))
    write_synthetic_images(Path("cifar/test"), 3, ["white", "yellow"])
    arguments = f"grocery cifar model --updates 2 --cifar-shots 2 --set backbone={backbone}"
    output = CliRunner().invoke(unknown.main, arguments.split(), catch_exceptions=False).stdout
    assert "3 classes; accuracy 100.0%; 12 known, 4 withheld and 4 CIFAR-100 images" in output
    assert unknown.compute_auroc(torch.tensor([1.0, 3.0]), torch.tensor([0.0, 2.0])) == 0.75
