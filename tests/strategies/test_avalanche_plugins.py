"""Each row of the table of Avalanche's plugins in docs/avalanche.md."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.core import BasePlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import plugins
from avalanche.training.plugins.checkpoint import CheckpointPlugin
from avalanche.training.plugins.clock import Clock

from cl_prompts import UserError
from cl_prompts.backbones import load_backbone
from cl_prompts.strategies import Coda
from tests.builders import SIZE, draw_images

PAGE = (Path(__file__).parents[2] / "docs/avalanche.md").read_text(encoding="utf-8")
TABLE = {
    name: status
    for names, status in re.findall(r"^\| (`.*`) \| (Works|Conditional|Refused) \|", PAGE, re.M)
    for name in re.findall(r"`(\w+)`", names)
}


class ImageSampler(torch.nn.Module):
    def generate(self, count):
        return draw_images(count)


def build_generator():
    trained = []
    return SimpleNamespace(model=ImageSampler(), train=trained.append, trained=trained)


# Each builds, for a strategy, a plugin that changes what it learns.
WORKING = {
    "AGEMPlugin": lambda _: plugins.AGEMPlugin(8, 8),
    "CWRStarPlugin": lambda strategy: plugins.CWRStarPlugin(strategy.model, "linear"),
    "EWCPlugin": lambda _: plugins.EWCPlugin(1e4),
    "EWCPlugin online": lambda _: plugins.EWCPlugin(1e4, "online", 0.9),
    "GEMPlugin": lambda _: plugins.GEMPlugin(8, 0.5),
    "GSS_greedyPlugin": lambda _: plugins.GSS_greedyPlugin(16, 1, [3, SIZE, SIZE]),
    "GenerativeReplayPlugin": lambda _: plugins.GenerativeReplayPlugin(build_generator()),
    "LwFPlugin": lambda _: plugins.LwFPlugin(),
    "MASPlugin": lambda _: plugins.MASPlugin(),
    "RARPlugin": lambda _: plugins.RARPlugin(4, 8, use_adversarial_replay=False),
    "RWalkPlugin": lambda _: plugins.RWalkPlugin(10, delta_t=1),
    "ReplayPlugin": lambda _: plugins.ReplayPlugin(8),
    "SynapticIntelligencePlugin": lambda _: plugins.SynapticIntelligencePlugin(1e4),
}
# Those with a test of their own below.
OTHER_WORKING = {
    *("Clock", "EarlyStoppingPlugin", "EvaluationPlugin", "TrainGeneratorAfterExpPlugin"),
}
# The arguments of each plugin that is refused, or that is without its condition.
REFUSED = {
    "CWRStarPlugin": [torch.nn.Linear(1, 1)],
    "EarlyStoppingPlugin": [1, "test"],
    "GSS_greedyPlugin": [],
    "GenerativeReplayPlugin": [],
    "LFLPlugin": [1.0],
    "LRSchedulerPlugin": [torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)],
    "MIRPlugin": [4],
    "RARPlugin": [4],
}


def build_coda(backbone, **arguments):
    defaults = {"train_epochs": 1, "train_mb_size": 8, "lr": 0.01, "micro_batch": 16}
    defaults["evaluator"] = plugins.EvaluationPlugin(accuracy_metrics(stream=True), loggers=[])
    tower = load_backbone(backbone, precision="fp32")
    torch.manual_seed(0)
    return Coda(backbone=tower, prompt_blocks=[0, 1], **defaults | arguments)


def train_with(build_plugin, backbone, stream):
    """Return the parameters after three tasks, as a vector."""
    strategy = build_coda(backbone, mask_old_classes=False)  # so that a penalty has rows to hold
    strategy.plugins.insert(0, build_plugin(strategy))
    for experience in stream.train_stream:
        torch.manual_seed(0)
        strategy.train(experience, shuffle=False)
    assert strategy.model.task_classes == [[0, 1, 2], [3, 4], [5, 6]]
    return torch.nn.utils.parameters_to_vector(strategy.model.parameters())


def test_table_has_every_plugin_and_every_row_has_a_test():
    modules = pkgutil.iter_modules(plugins.__path__, f"{plugins.__name__}.")
    names = {
        name
        for module in (importlib.import_module(each.name) for each in modules)
        for name, member in inspect.getmembers(module, callable)
        if inspect.isclass(cls := inspect.unwrap(member))  # a deprecated class is wrapped
        and cls.__module__ == module.__name__
        and issubclass(cls, BasePlugin | plugins.EvaluationPlugin)
    }
    assert TABLE.keys() == names
    working = {name.split()[0] for name in WORKING} | OTHER_WORKING
    assert working == {name for name, status in TABLE.items() if status != "Refused"}


@pytest.mark.parametrize("name", WORKING)
def test_plugin_trains_a_growing_pool(name, backbone, stream):
    parameters = train_with(WORKING[name], backbone, stream)
    assert parameters.isfinite().all()
    assert not torch.equal(parameters, train_with(lambda _: BasePlugin(), backbone, stream))


@pytest.mark.parametrize("name", [name for name, status in TABLE.items() if status != "Works"])
def test_plugin_is_refused_with_a_reason(name, backbone):
    if name == "CheckpointPlugin":  # by Avalanche itself
        with pytest.raises(ValueError, match="save_checkpoint"):
            CheckpointPlugin(None)
        return
    plugin = getattr(plugins, name)(*REFUSED.get(name, []))
    with pytest.raises(UserError, match=rf"{name} cannot train Coda: it \w+ .{{20}}"):
        build_coda(backbone, plugins=[plugin], micro_batch=4, head="lda")


def test_online_ewc_keeps_each_importance_with_its_parameter(backbone, stream):
    separate, online = plugins.EWCPlugin(0), plugins.EWCPlugin(0, "online", 0.5)
    uncropped = [experience.dataset.eval() for experience in stream.train_stream[:2]]
    benchmark = benchmark_from_datasets(train=uncropped)  # both plugins see the same pixels
    build_coda(backbone, plugins=[separate, online]).train(benchmark.train_stream)
    first, second = separate.importances[0], separate.importances[1]
    for name, importance in second.items():
        earlier = first[name].expand(importance.shape) if name in first else 0
        torch.testing.assert_close(online.importances[1][name].data, importance.data + earlier / 2)


def test_early_stopping_reads_the_evaluator_and_stops_the_clock(backbone, stream):
    plugin = plugins.EarlyStoppingPlugin(1, "test", margin=2.0)  # no score improves by that much
    strategy = build_coda(backbone, plugins=[plugin], eval_every=1, train_epochs=5)
    for experience in stream.train_stream[:2]:
        strategy.train(experience, eval_streams=[stream.test_stream])
    assert isinstance(strategy.clock, Clock)
    assert (strategy.clock.train_exp_counter, strategy.clock.train_exp_epochs) == (2, 1)


def test_generator_is_trained_after_each_task(backbone, stream):
    replay = plugins.GenerativeReplayPlugin(generator := build_generator())
    strategy = build_coda(backbone, plugins=[replay, plugins.TrainGeneratorAfterExpPlugin()])
    strategy.train(stream.train_stream[:2])
    assert [experience.current_experience for experience in generator.trained] == [0, 1]
