"""Online streams: Avalanche's, and runs on Si-Blurry."""

from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError
from cl_prompts.data.loading import cache
from cl_prompts.laws.isolation import assert_identical
from cl_prompts.reporting.console import format_results_table, format_summary_table
from cl_prompts.reporting.metrics import AnytimeAccuracy
from cl_prompts.scenarios import load_benchmark
from cl_prompts.storage.model_files import read_model
from cl_prompts.strategies import PromptStrategy
from tests.builders import SIZE, build_small_strategy, get_small_settings


@pytest.fixture
def run_stream(backbone, image_directory):
    """Runs on 56 images in batches of 8, which grow at 0, 24 and 48, and evaluate at 24 and 40."""

    def run(strategy, function=cl_prompts.run, **settings):
        settings = get_small_settings(backbone, eval_interval=20, epochs=1) | settings
        return function(strategy, "folder-si-blurry", data=image_directory, **settings)

    return run


def count_groups(strategy):
    return len(strategy.model.prompts.list_pools()[0].components.groups)


@pytest.mark.parametrize(
    ("has_boundaries", "interval", "expected"),
    [
        (False, None, [1, 1, 1, 1, 1, 1, 1]),
        (False, 16, [1, 1, 2, 2, 3, 3, 4]),
        (True, 16, [1, 1, 1, 2, 2, 3, 3]),
    ],
)
def test_pool_grows_by_interval_or_at_visible_boundaries(
    backbone, stream, has_boundaries, interval, expected
):
    strategy, counts = build_small_strategy("coda", backbone, growth_interval=interval), []
    for batch in split_online_stream(stream.train_stream, 8, access_task_boundaries=has_boundaries):
        strategy.train(batch.train())  # in this mode, reading a hidden boundary raises
        counts.append(count_groups(strategy))
    assert counts == expected
    assert strategy.model.class_names == stream.class_names


def test_one_optimizer_serves_all_batches_of_an_interval(backbone, stream):
    strategy = build_small_strategy("coda", backbone, head="linear", epochs=1)
    strategy.train(split_online_stream(stream.train_stream, 8))
    steps = {int(strategy.optimizer.state[p]["step"]) for p in strategy.model.parameters()}
    assert steps == {7}


@pytest.mark.parametrize(("masks", "expected"), [(True, [3, 4]), (False, [0, 1, 2, 3, 4])])
def test_loss_is_over_the_classes_of_the_batch_or_all_seen(backbone, stream, masks, expected):
    strategy = build_small_strategy("coda", backbone, head="linear", mask_old_classes=masks)
    strategy.train(split_online_stream(stream.train_stream[:2], 24))
    assert strategy.model.training_head.bias.grad.nonzero()[:, 0].tolist() == expected


def test_running_statistics_equal_those_of_whole_tasks(backbone, stream):
    online, offline = (build_small_strategy("frozen", backbone) for _ in range(2))
    online.train(split_online_stream(stream.train_stream, 5))
    offline.train(stream.train_stream)
    assert_close(online.model.head.means, offline.model.head.means)
    assert_close(online.model.head.scatter, offline.model.head.scatter, rtol=1e-3, atol=1e-4)


def test_anytime_accuracy_ignores_unseen_classes(backbone, stream):
    class FirstClassPredictor(SupervisedPlugin):
        def after_eval_forward(self, strategy, **kwargs):
            strategy.mb_output[:, 0] = 1e12

    metric = AnytimeAccuracy()
    strategy = build_small_strategy("frozen", backbone, [FirstClassPredictor()], [metric])
    for batch in split_online_stream(stream.train_stream, 24):
        strategy.train(batch)
        strategy.eval(stream.test_stream)
    assert metric.result() == pytest.approx(fmean([100 / 3, 100 / 5, 100 / 7]))


@pytest.mark.parametrize("name", ["s-prompts", "hide-prompt", "ease"])
def test_method_that_needs_whole_tasks_is_refused_before_any_output(name, run_stream):
    with pytest.raises(UserError, match="is fitted to all the images of each task"):
        run_stream(name, out="out")
    assert not Path("out").exists()


def test_benchmark_shows_no_boundary(image_directory):
    options = {"data": image_directory, "image_size": SIZE, "batch_size": 10}
    batches = load_benchmark("folder-si-blurry", **options).train_stream
    assert [len(batch.dataset) for batch in batches] == [10] * 5 + [6]
    for batch in batches:
        assert not (batch.is_first_subexp or batch.is_last_subexp or batch.origin_experience)
        assert {item[2] for item in batch.dataset} == {0}


def test_results_have_the_anytime_accuracy_and_the_model_reproduces_the_last(
    run_stream, image_directory
):
    summary = run_stream("coda", cl_prompts.run_seeds, seeds=[0, 1], out="out")
    results = run_stream("coda", out="out/seed-0")
    curve = results["accuracy_curve"]
    assert [point["images"] for point in curve] == [24, 40, 56]
    assert results["anytime_accuracy"] == pytest.approx(fmean(p["accuracy"] for p in curve[:2]))
    assert summary["anytime_accuracy"]["values"][0] == results["anytime_accuracy"]
    assert "Anytime accuracy" in format_results_table(results)
    assert "Anytime accuracy" in format_summary_table(summary)
    model, files = cl_prompts.load("out/seed-0/model"), sorted(image_directory.glob("test/*/*"))
    is_correct = [
        p == file.parent.name for p, file in zip(model.predict(files), files, strict=True)
    ]
    assert results["final_accuracy"] == pytest.approx(100 * fmean(is_correct))
    assert len(model.model.task_classes) == 3
    cl_prompts.report(["out"], out="report")


def test_no_image_is_read_after_its_batch(run_stream, monkeypatch):
    batch_indices, started = {}, []
    read_image, train = cache.read_image, PromptStrategy.train

    def record_read(path, *arguments, **options):
        if path.parts[-3] == "train":
            batch_indices.setdefault(path, set()).add(started[-1])
        return read_image(path, *arguments, **options)

    def record_batch(strategy, batch):
        started.append(batch.current_experience)
        train(strategy, batch)

    monkeypatch.setattr(cache, "read_image", record_read)
    monkeypatch.setattr(PromptStrategy, "train", record_batch)
    run_stream("coda-online")
    assert Counter(map(tuple, batch_indices.values())) == {(index,): 8 for index in range(7)}


@pytest.mark.parametrize(
    ("name", "settings"), [("coda-online", {}), ("dualprompt", {"replay_size": 6})]
)
def test_resumed_run_equals_an_uninterrupted_one(name, settings, run_stream, monkeypatch):
    settings = settings | {"growth_interval": 24}
    expected, train, trained = run_stream(name, out="whole", **settings), PromptStrategy.train, []

    def train_until_interrupted(strategy, batch):
        trained.append(batch.current_experience)
        if trained == [0, 1, 2, 3, 4, 5]:
            raise KeyboardInterrupt
        train(strategy, batch)

    monkeypatch.setattr(PromptStrategy, "train", train_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_stream(name, out="resumed", **settings)
    torch.manual_seed(1)
    actual = run_stream(name, out="resumed", **settings)
    assert trained[6:] == [3, 4, 5, 6]
    assert actual["accuracy_curve"] == expected["accuracy_curve"]
    assert_identical(*(read_model(Path(out, "model")).tensors for out in ("resumed", "whole")))
