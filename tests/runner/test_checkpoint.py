"""An interrupted run resumes from its last task or epoch, with the state of its plugins."""

import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError
from cl_prompts.runner import checkpoint
from cl_prompts.storage.checkpoint_file import open_checkpoint, write_checkpoint
from cl_prompts.strategies.template import EpochTemplate
from tests.builders import allow_small_tasks, get_small_settings

EXAMPLE = Path(__file__).parents[2] / "examples/softmax_router.py"
STRATEGY_WITH_PLUGIN = """
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins as stock, storage_policy as buffers
from cl_prompts.strategies import PromptStrategy

class RateDecay(SupervisedPlugin):
    epoch_count = 0

    def before_training_epoch(self, strategy, **kwargs):
        self.epoch_count += 1
        strategy.optimizer.param_groups[0]["lr"] = 0.01 / self.epoch_count

class SavedRateDecay(RateDecay):
    def state_dict(self):
        return dict(epoch_count=self.epoch_count)

    def load_state_dict(self, state):
        self.epoch_count = state["epoch_count"]

class ClassAdder(SavedRateDecay):
    def after_training_epoch(self, strategy, **kwargs):
        strategy.model.add_classes([6 + self.epoch_count])

class Composed(PromptStrategy):
    def __init__(self, *, backbone, temperature, plugins=(), **arguments):
        prompts = SoftmaxPrompts(backbone, temperature=temperature)
        super().__init__(backbone=backbone, prompts=prompts, plugins=[{}, *plugins], **arguments)

method = Method(prompts=SoftmaxPrompts, settings=SoftmaxSettings, strategy=Composed)
"""


def resume_after_interruption(monkeypatch, epoch_index, run):
    """Interrupt `run` at `epoch_index`, and return the epoch count of resuming it.

    The resumed run must write the same weights and scores as an uninterrupted one.
    """
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL_S", 0)
    monkeypatch.setattr(checkpoint, "MAX_SAVE_OVERHEAD", math.inf)
    expected, run_epoch, epochs = run("expected"), EpochTemplate.training_epoch, []

    def count_or_interrupt(strategy, **kwargs):
        epochs.append(None)
        if len(epochs) == epoch_index + 1:
            raise KeyboardInterrupt
        run_epoch(strategy, **kwargs)

    monkeypatch.setattr(EpochTemplate, "training_epoch", count_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("actual")
    ignored = {"timing": None, "out": None}
    assert run("actual") | ignored == expected | ignored
    paths = (Path(out, "model/weights.safetensors") for out in ("expected", "actual"))
    assert len({path.read_bytes() for path in paths}) == 1
    return len(epochs) - epoch_index - 1


@pytest.fixture
def run_two_tasks(backbone, image_directory):
    def build_runner(strategy, **overrides):
        settings = get_small_settings(backbone, tasks=2, data=image_directory) | overrides
        return lambda out: cl_prompts.run(strategy, "folder", out=out, **settings)

    return build_runner


@pytest.mark.parametrize(
    ("strategy", "epoch_index", "settings"),
    [
        ("coda", 1, {}),
        ("coda-plus", 3, {}),  # drift correction, and a schedule by step
        ("vpt-deep", 3, {"precision": "fp16"}),  # dropout, momentum and a loss scale
        ("finetune", 3, {"head": "aligned"}),
        ("inflora", 3, {}),  # keys from the task's images
        ("sd-lora", 3, {}),  # magnitudes that each task resets
        ("e2-lora", 3, {}),  # a reallocation that must not happen twice
        ("maple", 3, {"prompt_depth": 2}),
    ],
)
def test_a_task_resumes_from_its_last_epoch(
    strategy, epoch_index, settings, run_two_tasks, clip, monkeypatch
):
    settings = settings | allow_small_tasks(strategy)
    run = run_two_tasks(strategy, **settings | ({"backbone": clip} if strategy == "maple" else {}))
    assert resume_after_interruption(monkeypatch, epoch_index, run) == 4 - epoch_index


@pytest.mark.parametrize(
    ("plugin", "resumed_epoch_count"),
    [
        ("stock.ReplayPlugin(8)", 1),
        ("stock.ReplayPlugin(8, storage_policy=buffers.ClassBalancedBuffer(8))", 1),
        ("stock.ReplayPlugin(8, storage_policy=buffers.ReservoirSamplingBuffer(8))", 1),
        ("stock.EWCPlugin(1e4)", 1),
        ("stock.LwFPlugin()", 1),
        ("SavedRateDecay()", 1),
        ("RateDecay()", 3),  # with no state_dict, the run starts again
    ],
)
def test_a_run_resumes_with_the_state_of_its_plugins(
    plugin, resumed_epoch_count, run_two_tasks, monkeypatch
):
    Path("mine.py").write_text(EXAMPLE.read_text() + STRATEGY_WITH_PLUGIN.format(plugin))
    run = run_two_tasks("mine.py", tasks=3, epochs=1)
    assert resume_after_interruption(monkeypatch, 2, run) == resumed_epoch_count


@pytest.mark.parametrize(
    ("plugin", "resumed_epoch_count"),
    [("stock.ReplayPlugin(8)", 1), ("stock.LwFPlugin()", 1), ("ClassAdder()", 1)],
)
@pytest.mark.parametrize("has_state_dict", [True, False])
def test_a_users_strategy_resumes_from_an_epoch_only_with_a_state_dict(
    plugin, resumed_epoch_count, has_state_dict, run_two_tasks, monkeypatch
):
    source = EXAMPLE.read_text() + STRATEGY_WITH_PLUGIN.format(plugin)
    declaration = "Composed.state_dict = PromptStrategy.state_dict" * has_state_dict
    Path("mine.py").write_text(source + declaration)
    expected_count = resumed_epoch_count + (not has_state_dict)
    assert resume_after_interruption(monkeypatch, 3, run_two_tasks("mine.py")) == expected_count


def test_a_nested_state_survives_the_file():
    shared = torch.arange(6.0).view(2, 3)
    state = {"by_index": {0: {"a": shared, "b": shared.T}}, "values": [1.5, True, [shared[0]]]}
    write_checkpoint(Path("file"), "hash", state)
    with open_checkpoint(Path("file"), "hash") as loaded:
        assert_close(loaded, state, rtol=0, atol=0)
    with pytest.raises(UserError, match="has a set at /plugin/labels"):
        write_checkpoint(Path("file"), "hash", {"plugin": {"labels": {1}}})
