"""What the laws do not cover of RanPAC, EASE, HiDe-Prompt, S-Prompts and replay."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError, laws, recipes
from cl_prompts.laws import equations, isolation
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.plugins.replay import ReservoirReplayPlugin
from cl_prompts.scenarios import load_benchmark
from tests import baseline_oracles
from tests.builders import SIZE, WIDTH, allow_small_tasks, build_small_strategy, draw_images

OWN_HEADS = {"simplecil": "ncm", "fecam": "fecam", "ranpac": "ridge", "ease": "subspaces"}
OWN_HEADS |= {"hide-prompt": "centroids", "s-prompts": "task-linear", "replay": "linear"}


@pytest.mark.parametrize("scenario", ["folder", "digits-5"])
def test_scenarios_keep_each_baselines_head(scenario):
    assert {n: recipes.resolve_settings(n, scenario, {}).head for n in OWN_HEADS} == OWN_HEADS


@pytest.mark.parametrize("head", ["subspaces", "task-linear"])
def test_head_refuses_a_method_that_it_cannot_read(head, backbone):
    with pytest.raises(UserError, match=f"head={head} needs a method"):
        build_small_strategy("coda", backbone, head=head)


@pytest.mark.parametrize("name", ["ranpac", "ease", "hide-prompt", "s-prompts"])
def test_saved_model_learns_more_classes_and_predicts_from_views(name, backbone):
    settings = {"backbone": backbone, "epochs": 1, "precision": "bf16"} | allow_small_tasks(name)
    first, second = (["red", "blue"], ["green", "white"])
    cl_prompts.learn(
        "model", write_synthetic_images(Path("a"), 6, first), strategy=name, **settings
    )
    cl_prompts.learn("model", write_synthetic_images(Path("b"), 6, second))
    classifier, files = cl_prompts.load("model"), [Path("a/red/0.png"), Path("b/green/0.png")]
    assert classifier.model.adapted_task_count == (1 if name == "ranpac" else 2)
    assert classifier.logits(files).shape == (2, 4)
    untuned = classifier.with_test_time("tpt", views=3, tuning_lr=1e-9).logits(files)
    tuned = classifier.with_test_time("tpt", views=3, tuning_lr=0.1).logits(files)
    assert untuned.isfinite().all() and not tuned.equal(untuned)


def test_adapter_pools_give_the_features_of_the_direct_path(backbone, stream):
    strategy = build_small_strategy("ease", backbone, lr=1.0)
    strategy.train(stream.train_stream[:2])
    model, images = strategy.model.eval(), draw_images(3)
    features = model.encode(images)[0]
    with model.prompts.expose_pools():
        assert_close(model.encode(images)[0], features)
    assert not torch.allclose(*features.split(WIDTH, dim=1), atol=1e-3)


def test_s_prompts_keeps_a_head_for_each_domain(backbone):
    # The domains differ in colour, and name the colours' classes in opposite orders.
    for domain, colours in {"cold": ["blue", "cyan"], "warm": ["yellow", "red"]}.items():
        for label, colour in zip("ab", colours, strict=True):
            directory = write_synthetic_images(Path("data", domain), 10, [colour])
            (directory / colour).rename(directory / label)
    benchmark = load_benchmark("folder-domains", data="data", image_size=SIZE)
    strategy = build_small_strategy("s-prompts", backbone, epochs=6, lr=0.1)
    strategy.train(benchmark.train_stream[0])
    rows = strategy.model.head.weight.clone()
    strategy.train(benchmark.train_stream[1])
    model = strategy.model.eval()
    assert model.head.weight[:, :1].equal(rows)
    for experience in benchmark.test_stream:
        images = torch.stack([image for image, *_ in experience.dataset])
        assert model(images).argmax(dim=1).tolist() == list(experience.dataset.targets)


def test_s_prompts_predicts_the_selected_tasks_own_classes(backbone, stream):
    strategy = build_small_strategy("s-prompts", backbone, epochs=6, lr=0.1)
    strategy.train(stream.train_stream)
    for experience in stream.test_stream:
        images = torch.stack([image for image, *_ in experience.dataset])
        assert strategy.model.eval()(images).argmax(dim=1).tolist() == list(
            experience.dataset.targets
        )


def test_hide_prompt_stores_the_mixed_prefix_and_its_own_centroids(backbone, stream):
    class PrefixRecorder(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            self.rows = strategy.model.prompts.list_pools()[0].components().detach()

    recorder = PrefixRecorder()
    strategy = build_small_strategy(
        "hide-prompt", backbone, [recorder], prompt_momentum=0.25, lr=10
    )
    strategy.train(stream.train_stream)
    model, rows = strategy.model.eval(), recorder.rows
    expected = 0.75 * rows[2] + 0.25 * rows[:2].mean(dim=0)
    assert_close(model.prompts.list_pools()[0].components()[2], expected)
    with model.prompts.router.select_newest_task():
        features = strategy.task_features.encode()
    # With 8 images a class, each is a centroid.
    for means in (model.prompts.centroids[-2:], model.head.means[model.task_classes[-1]]):
        assert (features[:, None] - means.flatten(0, 1)).norm(dim=2).amin(dim=1).max() < 1e-4


def test_hide_prompt_matches_its_oracle_where_the_contrastive_loss_dominates(backbone):
    oracle, law = baseline_oracles.run_hide_prompt, equations.matches_the_equations
    settings = {"contrastive_weight": 10, "prompt_momentum": 0.5, "selector_epochs": 1}
    laws.check("hide-prompt", law, oracle=oracle, backbone=backbone, epochs=1, **settings)


def test_replay_adds_a_buffer_batch_to_each_batch(backbone, stream):
    batches = []

    class BatchRecorder(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            is_old = strategy.mb_y < strategy.model.task_classes[-1][0]
            batches.append((int((~is_old).sum()), int(is_old.sum())))

    strategy = build_small_strategy("replay", backbone, [BatchRecorder()], epochs=1, replay_size=10)
    strategy.train(stream.train_stream)
    assert batches == [(8, 0)] * 3 + [(8, 8)] * 4
    assert sum(map(len, strategy.replayed_datasets)) == 10


def test_reservoir_is_a_uniform_sample_of_all_tasks():
    plugin = ReservoirReplayPlugin(1000)
    for size in (500, 6000, 3500):
        plugin.after_training_exp(SimpleNamespace(experience=SimpleNamespace(dataset=range(size))))
    assert len(set(plugin.entries)) == 1000
    counts = Counter(task for task, _ in plugin.entries)
    assert [counts[task] for task in range(3)] == pytest.approx([50, 600, 350], abs=60)


def test_replay_reads_old_images_and_resumes_with_a_full_buffer(backbone):
    resuming, reading = laws.persistence.resuming_changes_nothing, isolation.old_images_are_not_read
    with pytest.raises(AssertionError, match=f"breaks the law {reading.__name__}"):
        laws.check("replay", resuming, reading, backbone=backbone, epochs=1, replay_size=10)


def test_replay_saves_no_buffer_and_refuses_an_update_that_needs_it(backbone, image_directory):
    settings = {"data": image_directory, "backbone": backbone, "epochs": 1, "tasks": 2}
    for name in ("replay", "finetune"):
        cl_prompts.run(name, "folder", out=name, head="linear", **settings)
    sizes = {
        Path(name, "model/weights.safetensors").stat().st_size for name in ("replay", "finetune")
    }
    assert len(sizes) == 1
    images = write_synthetic_images(Path("new"), 4, ["red", "blue"], seed=5)
    with pytest.raises(UserError, match="no images for replay_size=1000"):
        cl_prompts.learn("replay/model", images)
    assert cl_prompts.learn("replay/model", images, replay_size=0)["images"]
