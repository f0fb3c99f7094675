"""Evaluation in full batches across test tasks, from cached features."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation import PluginMetric
from torch.testing import assert_close

from cl_prompts.data.loading import cache
from tests.builders import build_small_strategy
from tests.strategies.test_base import record_pass_sizes


class OutputRecorder(PluginMetric):
    """Records the logits and labels by experience, and if `reads_images` the images."""

    def __init__(self, reads_images=False):
        super().__init__()
        self.reads_images = reads_images

    def reset(self):
        self.batches = []

    def result(self):
        return [torch.cat(field) for field in zip(*self.batches, strict=True)]

    def before_eval(self, strategy):
        self.reset()

    def after_eval_iteration(self, strategy):
        tasks = torch.full_like(strategy.mb_y, strategy.experience.current_experience)
        images = [strategy.mb_x] if self.reads_images else []
        self.batches.append([strategy.mb_output, strategy.mb_y, tasks, *images])


def load_images(stream):
    return torch.stack([item[0] for task in stream.test_stream for item in task.dataset])


def test_passes_are_full_and_hooks_see_each_experience(backbone, stream):
    recorder = OutputRecorder(reads_images=True)
    strategy = build_small_strategy("coda", backbone, metrics=[recorder], epochs=1)
    strategy.train(stream.train_stream)
    strategy.eval_mb_size, pass_sizes = 8, record_pass_sizes(strategy.model.tower)
    strategy.eval(iter(stream.test_stream))
    assert pass_sizes == [8, 8, 8, 8, 5, 5]  # the query and the prompted pass of 9 + 6 + 6 images
    logits, labels, tasks, images = recorder.result()
    assert labels.tolist() == [item[1] for task in stream.test_stream for item in task.dataset]
    assert tasks.tolist() == [0] * 9 + [1] * 6 + [2] * 6
    assert_close(images, load_images(stream))
    assert_close(logits, strategy.model.eval()(images), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("name", ["frozen", "coda"])
def test_unchanged_features_need_no_pass_and_no_file(name, backbone, stream, monkeypatch):
    strategy = build_small_strategy(name, backbone, epochs=1)
    strategy.train(stream.train_stream[0])
    strategy.eval(stream.test_stream)
    if name == "frozen":
        strategy.train(stream.train_stream[1])
    pass_sizes = record_pass_sizes(strategy.model.tower)
    monkeypatch.delattr(cache, "read_image")
    strategy.eval(stream.test_stream)
    assert pass_sizes == []


@pytest.mark.parametrize("name", ["coda", "finetune"])
def test_changed_parameter_invalidates_the_features(name, backbone, stream):
    recorder = OutputRecorder()
    strategy = build_small_strategy(name, backbone, metrics=[recorder], head="linear", epochs=1)
    strategy.train(stream.train_stream[0])
    strategy.eval(stream.test_stream)
    before = recorder.result()[0]
    next(strategy.model.parameters()).data.normal_(std=5)
    strategy.eval(stream.test_stream)
    assert not torch.allclose(recorder.result()[0], before, atol=1e-3)
    assert_close(recorder.result()[0], strategy.model.eval()(load_images(stream)))


def test_plugin_may_change_the_images_and_the_model_between_batches(backbone, stream):
    class PerturbingPlugin(SupervisedPlugin):
        def before_eval_exp(self, strategy, **kwargs):
            next(strategy.model.prompts.parameters()).data += 1

        def before_eval_forward(self, strategy, **kwargs):
            strategy.mbatch[0] = 1 - strategy.mb_x

        def after_eval_forward(self, strategy, **kwargs):
            differences.append((strategy.mb_output - strategy.model(strategy.mb_x)).abs().max())

    differences = []
    strategy = build_small_strategy("coda", backbone, [PerturbingPlugin()], head="linear", epochs=1)
    strategy.train(stream.train_stream[0])
    strategy.eval(stream.test_stream)
    assert differences == [0] * 3
