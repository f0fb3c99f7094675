"""The prediction rate of `coda-lora` after one task and after many: python -m benchmarks.merged

The models train on two random images a task. They and timm's own model then alternate on one batch.
"""

import copy
from collections.abc import Callable
from statistics import median
from time import perf_counter

import click
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor
from torch.utils.data import TensorDataset

from cl_prompts.backbones import Tower, load_backbone
from cl_prompts.backbones.loading import load_library_model
from cl_prompts.model import PromptedClassifier
from cl_prompts.strategies import CodaLora


def train_models(tower: Tower, task_count: int) -> list[PromptedClassifier]:
    """Return a model on `tower` after its first task, and after `task_count`."""
    size, datasets = tower.origin.image_size, []
    for labels in torch.arange(2 * task_count).split(2):
        targets = DataAttribute(labels.tolist(), "targets")
        pairs = TensorDataset(torch.rand(2, 3, size, size), labels)
        datasets.append(AvalancheDataset([pairs], data_attributes=[targets]))
    evaluator = EvaluationPlugin(loggers=[BaseLogger()])
    strategy = CodaLora(backbone=tower, train_epochs=1, evaluator=evaluator)
    stream = benchmark_from_datasets(train=datasets).train_stream
    strategy.train(stream[0])
    first = copy.deepcopy(strategy.model)
    strategy.train(stream[1:])
    return [first.eval(), strategy.model.eval()]


@click.command(help=__doc__)
@click.option("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
@click.option("--tasks", "task_count", default=50)
@click.option("--batch-size", default=16)
@click.option("--rounds", default=9, help="Timed rounds after a warm-up.")
def main(backbone: str, task_count: int, batch_size: int, rounds: int) -> None:
    tower = load_backbone(backbone, device="cpu", precision="fp32")
    first, last = train_models(tower, task_count)
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "timm's model": load_library_model(backbone).eval(),
        "The plain tower": lambda images: tower(tower.embed_tokens(images)),
        "After 1 task": first,
        f"After {task_count} tasks": last,
    }
    images = torch.rand(batch_size, 3, tower.origin.image_size, tower.origin.image_size)
    seconds: dict[str, list[float]] = {title: [] for title in functions}
    with torch.no_grad():
        for _ in range(1 + rounds):
            for title, function in functions.items():
                start_time = perf_counter()
                function(images)
                seconds[title].append(perf_counter() - start_time)
    for title, values in seconds.items():
        click.echo(f"{title}: {batch_size / median(values[1:]):.1f} images/s")


if __name__ == "__main__":
    main()
