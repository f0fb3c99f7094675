"""The data, backbone and strategies that the laws examine."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor
from torch.utils.data import TensorDataset

from cl_prompts import recipes
from cl_prompts.backbones import load_backbone
from cl_prompts.backbones.loading import load_library_model
from cl_prompts.backbones.random_models import save_random_clip, save_random_vit
from cl_prompts.data.collection import read_collection
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.scenarios import make_benchmark, split_into_tasks
from cl_prompts.strategies import PromptStrategy, build_strategy
from cl_prompts.utils.io import StrPath

# Maps (library model, learned tensors by name, settings, images, is_training) to the logits and the
# method's auxiliary loss. The logits are those of the linear head, or of `oracle_head`.
Oracle = Callable[[Any, dict[str, Tensor], Any, Tensor, bool], tuple[Tensor, Tensor | float]]

_DEFAULT_SETTINGS: dict[str, Any] = {"tasks": 3, "epochs": 2, "batch_size": 8, "lr": 0.01}
_DEFAULT_SETTINGS |= {
    "lr_batch_size": None,
    "normalize": False,
    "precision": "fp32",
    "device": "cpu",
}


class InvariantFixture:
    """Seven classes in three tasks, and by default a random backbone of 12 blocks, in `directory`.

    The other arguments are those of `check`. Laws share a fixture, so each must leave it usable.
    """

    def __init__(
        self,
        strategy: StrPath,
        directory: Path,
        oracle: Oracle | None = None,
        oracle_head: str = "linear",
        **overrides: Any,
    ) -> None:
        self.oracle_head = oracle_head
        self.directory, self.image_directory, self.oracle = directory, directory / "images", oracle
        self.write_images()
        is_clip = recipes.resolve_settings(str(strategy), "folder", overrides).reads_class_names
        overrides = _DEFAULT_SETTINGS | {"head": "text" if is_clip else "linear"} | overrides
        if "backbone" not in overrides:
            save_backbone = save_random_clip if is_clip else save_random_vit
            overrides["backbone"] = save_backbone(directory / "backbone")
        self.settings = settings = recipes.resolve_settings(str(strategy), "folder", overrides)
        self.tower = load_backbone(settings.backbone, device="cpu", precision="fp32")
        collection = read_collection("folder", self.image_directory, False)
        self.scenario = split_into_tasks(collection, settings, 0)
        self.benchmark = make_benchmark(self.scenario, settings, self.tower.origin.image_size)
        # The test images [14, 3, size, size], in class order.
        self.pixels = torch.stack([x for t in self.benchmark.test_stream for x, *_ in t.dataset])

    def write_images(self) -> None:
        """Write, or restore, the files of `image_directory`."""
        write_synthetic_images(self.image_directory / "train", 8)
        write_synthetic_images(self.image_directory / "test", 2, seed=1)

    def load_library_model(self) -> Any:
        """Return a new, frozen instance of timm's or open_clip's model for the backbone."""
        return load_library_model(self.settings.backbone).eval().requires_grad_(False)

    def build_strategy(
        self, plugins: Sequence[SupervisedPlugin] = (), **overrides: Any
    ) -> PromptStrategy:
        """Reset torch's seed, and return an untrained strategy with `plugins` and `overrides`."""
        torch.manual_seed(0)
        settings, task_count = self.settings.model_copy(update=overrides), len(self.scenario.train)
        arguments: Any = {"plugins": list(plugins), "evaluator": EvaluationPlugin(loggers=[])}
        return build_strategy(settings, self.tower, task_count, **arguments)

    @property
    def trained_strategy(self) -> PromptStrategy:
        """A strategy that has learned all tasks. Laws may evaluate it, but must not train it."""
        return self._training_result[0]

    @property
    def trained_state(self) -> dict[str, Tensor]:
        """The state dict of `trained_strategy`'s model before any evaluation."""
        return self._training_result[1]

    @cached_property
    def _training_result(self) -> tuple[PromptStrategy, dict[str, Tensor]]:
        strategy = self.build_strategy()
        strategy.train(self.benchmark.train_stream)
        return strategy, deepcopy(strategy.model.state_dict())


def evaluate_pixels(
    strategy: PromptStrategy, pixels: Tensor, label: int = 0, task: int = 0
) -> Tensor:
    """Return the logits [images, classes] of `pixels`, evaluated as class `label` of `task`."""
    labels = [label] * len(pixels)
    task_labels = DataAttribute([task] * len(pixels), "targets_task_labels", use_in_getitem=True)
    dataset = AvalancheDataset(
        [TensorDataset(pixels, torch.tensor(labels))],
        data_attributes=[DataAttribute(labels, "targets"), task_labels],
    )
    stream = benchmark_from_datasets(test=[dataset] * (task + 1)).test_stream
    return collect_logits(strategy, stream[task])


def collect_logits(strategy: PromptStrategy, experience: Any) -> Tensor:
    """Return the logits [images, classes] of `strategy`'s evaluation loop on `experience`."""
    batches = []

    class LogitRecorder(SupervisedPlugin):
        def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
            batches.append(strategy.mb_output)

    strategy.plugins.insert(0, LogitRecorder())
    strategy.eval(experience)
    del strategy.plugins[0]
    return torch.cat(batches)
