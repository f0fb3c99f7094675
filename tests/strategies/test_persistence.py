"""Saving and restoring a strategy from one's own loop."""

from pathlib import Path

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.training.plugins import EvaluationPlugin
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError
from cl_prompts.backbones import load_backbone
from cl_prompts.laws.fixture import collect_logits
from cl_prompts.laws.isolation import assert_identical
from cl_prompts.scenarios import load_benchmark
from cl_prompts.strategies import Coda
from tests.builders import SIZE, draw_images
from tests.strategies.test_avalanche import build_tensor_dataset, load_small_strategy
from tests.strategies.test_optimizers import build_linear_decay


def train_seeded(strategy, experiences):
    torch.manual_seed(1)
    strategy.train(experiences)
    return strategy.model.state_dict()


@pytest.mark.parametrize("name", ["coda", "coda-lora"])
@pytest.mark.parametrize("is_online", [False, True])
def test_avalanche_checkpoint_resumes_exactly(name, is_online, backbone, stream):
    tasks = stream.train_stream[1:]
    experiences = list(split_online_stream(tasks, 8) if is_online else tasks)
    original, fresh = (
        load_small_strategy(name, backbone, scheduler=build_linear_decay, train_epochs=1)
        for _ in range(2)
    )
    original.train(experiences[0])
    original.eval(stream.test_stream)
    save_checkpoint(original, "checkpoint.pt")
    resumed, trained_count = maybe_load_checkpoint(fresh, "checkpoint.pt")
    assert trained_count == 1
    assert_identical(*(train_seeded(each, experiences[1:]) for each in (resumed, original)))


@pytest.mark.parametrize("name", ["coda", "coda-lora"])
@pytest.mark.parametrize("select", [lambda s: s, lambda s: s.model], ids=["strategy", "model"])
def test_state_dict_loads_into_a_fresh_strategy(name, select, backbone, stream):
    original, fresh = (load_small_strategy(name, backbone, train_epochs=1) for _ in range(2))
    original.train(stream.train_stream[:2])
    torch.save(select(original).state_dict(), "state.pt")
    select(fresh).load_state_dict(torch.load("state.pt", weights_only=True))
    assert fresh.model.class_names == stream.class_names
    assert_identical(*(each.model.eval()(draw_images(3)) for each in (fresh, original)))
    assert_identical(*(train_seeded(each, stream.train_stream[2]) for each in (fresh, original)))


def test_saved_model_predicts_with_the_benchmarks_preprocessing(backbone, image_directory):
    benchmark = load_benchmark(
        "folder", data=image_directory, image_size=SIZE, tasks=1, test_crop=0.5
    )
    tower, evaluator = load_backbone(backbone, precision="fp32"), EvaluationPlugin(loggers=[])
    strategy = Coda(
        backbone=tower, head="lda", components_per_task=3, train_epochs=1, evaluator=evaluator
    )
    strategy.train(benchmark.train_stream)
    strategy.save_model("models/mine")
    model = cl_prompts.load("models/mine")
    assert model.class_names == benchmark.class_names
    expected = collect_logits(strategy, benchmark.test_stream[0])
    assert_close(model.logits(sorted(image_directory.glob("test/*/*"))), expected)
    assert model.learn(image_directory / "test", epochs=1)["images"] == 21


def test_dataset_without_targets_trains_and_its_model_saves(backbone, stream):
    tensors = build_tensor_dataset(stream.train_stream[:1])
    del tensors.targets
    benchmark = benchmark_from_datasets(train=[AvalancheDataset([tensors])])
    strategy = load_small_strategy("l2p", backbone, head="lda", train_epochs=1)
    with pytest.raises(UserError, match="no classes"):
        strategy.save_model("model")
    strategy.train(benchmark.train_stream)
    assert strategy.model.head.counts.tolist() == [8, 8, 8]
    for names in (["a", "b"], ["a", "b", "b"]):
        with pytest.raises(UserError, match="for each label below 3"):
            strategy.save_model("model", names)
    assert not Path("model").exists()
    strategy.save_model("model", ["a", "b", "c"])
    assert cl_prompts.load("model").predict(tensors.tensors[0][::8]) == ["a", "b", "c"]
    with pytest.raises(UserError, match="already exists"):
        strategy.save_model("model")
