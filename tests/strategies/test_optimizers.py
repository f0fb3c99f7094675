"""AdamW, the head's rate, and the factories of optimizers and schedulers."""

from functools import partial

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

from cl_prompts import UserError
from tests.strategies.test_avalanche import load_small_strategy


class RateRecorder(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.rates = []

    def before_update(self, strategy, **kwargs):
        self.rates.append([group["lr"] for group in strategy.optimizer.param_groups])


def build_linear_decay(optimizer, step_count):
    return LambdaLR(optimizer, lambda step: 1 - step / step_count)


@pytest.mark.parametrize(
    ("optimizer", "reference_class"),
    [
        ("adamw", torch.optim.AdamW),
        (torch.optim.AdamW, torch.optim.AdamW),
        (partial(torch.optim.RMSprop, alpha=0.5), partial(torch.optim.RMSprop, alpha=0.5)),
    ],
)
def test_updates_match_torch_and_spare_earlier_rows(optimizer, reference_class, backbone, stream):
    class ReferencePlugin(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            head = strategy.model.training_head
            self.parameters = [*strategy.model.prompts.parameters(), head.weight, head.bias]
            self.copies = [parameter.detach().clone() for parameter in self.parameters]
            groups = [
                {"params": self.copies[:-2], "weight_decay": 0.3},
                {"params": self.copies[-2:-1], "weight_decay": 0.3, "lr": 0.04},
                {"params": self.copies[-1:], "weight_decay": 0, "lr": 0.04},
            ]
            self.optimizer = reference_class(groups, lr=0.01)

        def after_backward(self, strategy, **kwargs):
            for copy, parameter in zip(self.copies, self.parameters, strict=True):
                copy.grad = None if parameter.grad is None else parameter.grad.clone()
            self.optimizer.step()

    settings = {"optimizer": optimizer, "weight_decay": 0.3, "head_lr": 0.04, "train_epochs": 1}
    strategy = load_small_strategy(
        "coda", backbone, plugins=[plugin := ReferencePlugin()], **settings
    )
    strategy.train(stream.train_stream[0])
    assert_close([p.detach() for p in plugin.parameters], plugin.copies, rtol=0, atol=1e-4)
    rows = strategy.model.training_head.weight.clone()
    strategy.train(stream.train_stream[1])
    assert torch.equal(strategy.model.training_head.weight[:3], rows)


def test_head_rate_is_scaled_by_the_batch_size_and_scheduled(backbone, stream):
    settings = {"head_lr": 0.1, "lr_batch_size": 12, "train_mb_size": 24, "schedule": "cosine"}
    strategy = load_small_strategy("coda", backbone, plugins=[plugin := RateRecorder()], **settings)
    strategy.train(stream.train_stream[0])
    assert_close(plugin.rates, [[0.02, 0.2], [0.01, 0.1]])


@pytest.mark.parametrize("is_online", [False, True])
def test_scheduler_spans_each_task_and_replaces_the_schedule(is_online, backbone, stream):
    settings = {"scheduler": build_linear_decay, "schedule": "cosine", "growth_interval": 16}
    strategy = load_small_strategy("coda", backbone, plugins=[plugin := RateRecorder()], **settings)
    tasks = stream.train_stream[1:]
    strategy.train(split_online_stream(tasks, 8) if is_online else tasks)
    assert [rate for rate, _ in plugin.rates] == pytest.approx([0.01, 0.0075, 0.005, 0.0025] * 2)


def test_factory_with_its_own_rate_is_refused(backbone):
    with pytest.raises(UserError, match="Pass lr to the strategy only"):
        load_small_strategy("coda", backbone, optimizer=partial(torch.optim.SGD, lr=1))
