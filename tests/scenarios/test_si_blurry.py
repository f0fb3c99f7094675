"""The Si-Blurry stream against its definition."""

from collections import Counter
from itertools import accumulate, chain

import pytest

from cl_prompts import UserError, recipes
from cl_prompts.scenarios.si_blurry import draw_blurry_tasks
from tests.scenarios.test_tasks import build_scenario, create_samples, list_keys


def draw_tasks(seed, class_count=20, **settings):
    resolved = recipes.resolve_settings("coda", "folder-si-blurry", settings)
    samples = create_samples("train", [50] * class_count)
    return draw_blurry_tasks(samples, class_count, resolved, seed)


def count_by_task(tasks, label):
    return [sum(sample.label == label for sample in task) for task in tasks]


@pytest.mark.parametrize("name", ["cifar100", "imagenet-r", "folder"])
def test_scenarios_have_the_published_protocol(name):
    settings = recipes.resolve_settings("l2p", f"{name}-si-blurry", {})
    assert (settings.dataset, settings.tasks, settings.eval_interval) == (name, 5, 1000)
    assert (settings.disjoint_fraction, settings.blurry_fraction) == (0.5, 0.1)
    assert (settings.batch_size, settings.epochs, settings.optimizer) == (64, 3, "adam")
    assert settings.lr * settings.batch_size / settings.lr_batch_size == 5e-3


@pytest.mark.parametrize("class_count", [2, 20, 23])
def test_every_image_occurs_once(class_count):
    for seed in range(10):
        keys = list_keys(draw_tasks(seed, class_count))
        assert len(keys) == len(set(keys)) == 50 * class_count


def test_only_blurry_classes_leave_their_task_and_by_at_most_the_quota():
    moved_counts, blurred_class_counts = [], []
    for seed in range(20):
        tasks, unblurred = draw_tasks(seed, 23), draw_tasks(seed, 23, blurry_fraction=0)
        homes = [count_by_task(unblurred, label).index(50) for label in range(23)]
        moved = [50 - count_by_task(tasks, label)[homes[label]] for label in range(23)]
        assert not any(moved[:10])  # half of 23, rounded down to a multiple of 5
        moved_counts.append(sum(moved))
        blurred_class_counts.append(sum(map(bool, moved)))
    assert 65 / 2 < max(moved_counts) <= 65  # a tenth of 13 × 50
    assert max(blurred_class_counts) > 10  # not only the first class of each task


def test_task_sizes_vary_and_depend_only_on_the_seed():
    assert list_keys(draw_tasks(3)) == list_keys(draw_tasks(3))
    assert len({tuple(map(len, draw_tasks(seed))) for seed in range(5)}) == 5


def test_segments_end_at_evaluations_and_test_the_classes_seen():
    settings = {"split": "si-blurry", "batch_size": 64, "eval_interval": 200}
    scenario = build_scenario([45] * 20, [2] * 20, **settings)
    assert [*accumulate(map(len, scenario.train))] == [256, 448, 640, 832, 900]
    for count in range(1, 6):
        seen = {sample.label for sample in chain(*scenario.train[:count])}
        assert seen == set(range(len(seen)))
        assert Counter(s.label for s in chain(*scenario.test[:count])) == dict.fromkeys(seen, 2)
    for sample in chain(*scenario.train, *scenario.test):
        assert sample.key.startswith(f"{scenario.class_names[sample.label]}/")


@pytest.mark.parametrize("settings", [{"joint": True}, {"classes_per_task": 2}, {"tasks": 999}])
def test_conflicting_setting_is_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        build_scenario([5] * 4, [1] * 4, split="si-blurry", **settings)
