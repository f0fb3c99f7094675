"""`TrainingStep` and `HookedStep`: their gradients, and which one a strategy selects."""

import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from avalanche.evaluation import PluginMetric
from avalanche.logging import BaseLogger
from torch.testing import assert_close

from cl_prompts.backbones import load_backbone
from cl_prompts.reporting.metrics import AccuracyMatrix, EpochLoss
from cl_prompts.strategies import Frozen, PromptStrategy
from cl_prompts.strategies.hooked_step import HookedStep
from cl_prompts.training.step import TrainingStep
from tests.builders import build_small_strategy

HOOKS = "before_forward", "after_forward", "before_backward"
PASS_COUNT = 3  # of a batch of 24 images, with micro_batch=10
STEP_SETTINGS = {"epochs": 1, "batch_size": 24, "micro_batch": 10}


class EmptyMetric(PluginMetric):
    def reset(self):
        pass

    def result(self):
        return None


class GradientRecorder(SupervisedPlugin):
    """Records each step's loss, logits and gradients, and checks them against one full pass."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def after_backward(self, strategy, **kwargs):
        gradients = {n: p.grad.clone() for n, p in list_trainable_parameters(strategy.model)}
        self.steps.append((strategy.loss, strategy.mb_output, gradients))
        expected = compute_full_batch_gradients(strategy.model, strategy.mb_x, strategy.mb_y)
        assert_close((strategy.loss[0], gradients), expected, atol=1e-4, rtol=1e-3)


def list_trainable_parameters(model):
    return [(name, each) for name, each in model.named_parameters() if each.requires_grad]


def compute_full_batch_gradients(model, images, labels):
    classes, parameters = model.task_classes[-1], dict(list_trainable_parameters(model))
    features, queries = model.encode(images)
    loss = F.cross_entropy(model.classify(features)[:, classes], labels - classes[0])
    loss = loss + model.prompts.loss(queries)
    return loss, torch.autograd.grad(loss, parameters)


@pytest.fixture
def step_types(monkeypatch):
    """The class of each step that has run."""
    types, run = [], TrainingStep.run
    monkeypatch.setattr(
        TrainingStep, "run", lambda s, *a, **k: types.append(type(s)) or run(s, *a, **k)
    )
    return types


@pytest.fixture
def train_step(backbone, stream):
    def train_step(strategy_class=Frozen, **attributes):
        """Train one batch, with `attributes` set on the strategy."""
        tower = load_backbone(backbone, precision="fp32")
        sizes = {"train_epochs": 1, "train_mb_size": 24, "micro_batch": 10}
        strategy = strategy_class(backbone=tower, head="linear", **sizes)
        strategy.evaluator.loggers = []
        vars(strategy).update(attributes)
        strategy.train(stream.train_stream[0])

    return train_step


@pytest.mark.parametrize("name", ["coda", "l2p", "dualprompt", "coda-plus", "finetune", "maple"])
def test_both_steps_give_the_full_batch_gradients(name, backbone, clip, stream, step_types):
    settings = {"epochs": 1, "batch_size": 12, "micro_batch": 7, "mask_old_classes": True}
    settings |= {"prompt_depth": 2} if name == "maple" else {"head_init": "torch"}
    if name == "coda-plus":  # which adapts only with four steps
        settings |= {"epochs": 4}
    plain, hooked = GradientRecorder(), GradientRecorder()
    hooked.before_forward = lambda strategy, **kwargs: None
    for recorder in (plain, hooked):
        strategy = build_small_strategy(
            name, clip if name == "maple" else backbone, [recorder], **settings
        )
        strategy.train(stream.train_stream[:2])
    step_count = 3 * settings["epochs"]
    assert step_types == [TrainingStep] * step_count + [HookedStep] * step_count
    assert_close(hooked.steps, plain.steps, rtol=0, atol=0)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("base_class", [SupervisedPlugin, EmptyMetric, BaseLogger])
def test_listener_with_a_micro_batch_hook_selects_the_hooked_step(
    base_class, hook, backbone, stream, step_types
):
    sizes = []
    methods = {hook: lambda self, strategy, *_, **__: sizes.append(len(strategy.mb_y))}
    listener = type("Listener", (base_class,), methods)()
    plugins = [listener] if base_class is SupervisedPlugin else []
    metrics = [listener] if base_class is EmptyMetric else []
    strategy = build_small_strategy(
        "frozen", backbone, plugins, metrics, head="linear", **STEP_SETTINGS
    )
    strategy.evaluator.loggers = [listener] if base_class is BaseLogger else []
    strategy.train(stream.train_stream[0])
    assert (step_types, sizes) == ([HookedStep], [8] * PASS_COUNT)


@pytest.mark.parametrize("method", ["forward", "criterion", "backward", *(f"_{h}" for h in HOOKS)])
def test_overriding_part_of_a_pass_selects_the_hooked_step(method, train_step, step_types):
    sizes = []

    def override(self, **kwargs):
        sizes.append(len(self.mb_y))
        return getattr(PromptStrategy, method)(self, **kwargs)

    train_step(type("Subclass", (Frozen,), {method: override}))
    assert (step_types, sizes) == ([HookedStep], [8] * PASS_COUNT)


def test_retain_graph_selects_the_hooked_step(train_step, step_types):
    train_step(retain_graph=True)
    assert step_types == [HookedStep]


def test_hooks_outside_a_pass_keep_the_plain_step(backbone, stream, step_types):
    plugins, metrics = [SupervisedPlugin(), GradientRecorder()], [AccuracyMatrix(), EpochLoss()]
    strategy = build_small_strategy("coda", backbone, plugins, metrics, **STEP_SETTINGS)
    strategy.train(stream.train_stream[0])
    assert step_types == [TrainingStep]
