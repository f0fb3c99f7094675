import math

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch.testing import assert_close

from cl_prompts import laws, recipes
from cl_prompts.backbones import load_backbone
from cl_prompts.data.collection import read_collection
from cl_prompts.laws.fixture import evaluate_pixels
from cl_prompts.runner.estimate import estimate_work
from cl_prompts.scenarios import make_benchmark, split_into_tasks
from cl_prompts.strategies import load_strategy
from tests.builders import SIZE, build_small_strategy, draw_images, get_small_settings


def test_growing_the_pools_preserves_features(backbone, stream):
    strategy = build_small_strategy("coda-plus", backbone)
    strategy.train(stream.train_stream[0])
    model = strategy.model.eval()
    before, _ = model.encode(draw_images(3))
    model.start_task([3, 4])
    assert len(model.prompts.list_pools()[0].components()) == 32
    assert_close(model.encode(draw_images(3))[0], before)


@pytest.mark.parametrize(
    ("settings", "head_only"),
    [
        ({}, []),
        ({"min_classes": 3}, [1, 2]),
        ({"adapted_tasks": 1}, [1, 2]),
        ({"batch_size": 12}, [1, 2]),
        ({"epochs": 1}, [0, 1, 2]),
    ],
)
def test_small_and_late_tasks_are_head_only(settings, head_only, backbone, stream):
    strategy = build_small_strategy("coda-plus", backbone, **settings)
    strategy.train(stream.train_stream)
    assert strategy.model.head_only_tasks == head_only
    assert len(strategy.model.prompts.list_pools()[0].components()) == 16 * (3 - len(head_only))


def test_adaptation_requires_five_classes_by_default(backbone):
    strategy = load_strategy("coda-plus", backbone=load_backbone(backbone))
    decisions = [strategy.allows_adaptation(class_count, 1000, 0) for class_count in (1, 4, 5)]
    assert decisions == [False, False, True]


def test_invariants_hold_after_adaptation_ends(backbone):
    laws.check(
        "coda-plus", *laws.LAWS[2:], backbone=backbone, head="lda", adapted_tasks=1, min_classes=2
    )


def test_feature_cache_is_invalidated_by_adaptation(backbone, stream):
    strategy = build_small_strategy("coda-plus", backbone, head="linear")
    for task in stream.train_stream:
        strategy.train(task)
        strategy.model.start_task([0], adapts=False)
        assert_close(
            evaluate_pixels(strategy, draw_images(3)), strategy.model.eval()(draw_images(3))
        )


def test_rows_start_at_class_means_and_learning_rate_decays_per_step(backbone, stream):
    learning_rates, first_rows = [], []

    class UpdateRecorder(SupervisedPlugin):
        def before_update(self, strategy, **kwargs):
            learning_rates.append(strategy.optimizer.param_groups[0]["lr"])
            first_rows.append(strategy.model.training_head.weight[0].clone())

    strategy, task = (
        build_small_strategy("coda-plus", backbone, [UpdateRecorder()]),
        stream.train_stream[0],
    )
    pixels = torch.stack([image for image, label, _ in task.dataset.eval() if label == 0])
    expected = strategy.model.encode(pixels[:-1])[0].mean(dim=0)  # the last is held out
    strategy.train(task)
    assert_close(first_rows[0], expected)
    assert learning_rates == pytest.approx(
        [0.005 * (1 + math.cos(math.pi * s / 6)) for s in range(6)]
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("coda-plus", {}),
        ("coda-plus", {"adapted_tasks": 1}),
        ("coda-plus", {"head": "linear", "adapted_tasks": 2}),
        ("coda-lora", {}),
        ("inflora", {}),
        ("coda", {"drift_correction": False}),
        ("frozen", {"head": "aligned"}),
    ],
    ids=str,
)
def test_estimated_pass_count_matches_the_run(name, settings, backbone, image_directory):
    strategy, passes = build_small_strategy(name, backbone, **settings), []
    resolved = recipes.resolve_settings(name, "folder", get_small_settings(backbone, **settings))
    scenario = split_into_tasks(read_collection("folder", image_directory, False), resolved, 0)
    benchmark = make_benchmark(scenario, resolved, SIZE)
    estimate = estimate_work(strategy, scenario, first_task=0)
    strategy.model.tower.register_forward_hook(
        lambda tower, inputs, features: passes.append(len(features) * (1 + features.requires_grad))
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])
    assert sum(passes) == estimate.pass_count
