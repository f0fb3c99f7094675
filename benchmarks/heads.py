"""The cost and accuracy of heads on given features, as Markdown rows: python -m benchmarks.heads

Each task runs the plugins that follow training, so a time includes the calibration.
"""

from pathlib import Path
from time import perf_counter, process_time
from types import SimpleNamespace
from typing import Any, NamedTuple

import click
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.cli.options import parse_assignment
from cl_prompts.heads import Calibration, LinearHead
from cl_prompts.plugins.calibration import CalibrationPlugin
from cl_prompts.plugins.statistics import ClassStatisticsPlugin
from cl_prompts.registry import find_head
from cl_prompts.settings import HeadSettings
from cl_prompts.training.task_features import TaskFeatures
from cl_prompts.utils.distributed import DistributedContext

_TEST_IMAGE_COUNT = 20  # of each synthetic class
_CLASS_AXIS_COUNT = 100
_LINEAR_STEP_COUNT = 100


class Split(NamedTuple):
    features: Tensor  # [images, width]
    labels: Tensor  # [images], from 0


class GivenFeatures(TaskFeatures):
    """A task whose images are already encoded as `split`."""

    def __init__(self, split: Split, model: Any) -> None:
        dataset = SimpleNamespace(targets=split.labels.tolist(), eval=lambda: None)
        super().__init__(dataset, model, iter, DistributedContext())
        self._features = split.features


def draw_splits(class_count: int, image_count: int, width: int) -> tuple[Split, Split]:
    """Draw training and test features of Gaussians with a shared and an own covariance each."""
    scales = 4 * torch.arange(1, width + 1) ** -0.4
    own_scales = torch.arange(1, _CLASS_AXIS_COUNT + 1)[:, None] ** -0.5 / 4
    count, classes = image_count + _TEST_IMAGE_COUNT, []
    for _ in range(class_count):
        axes = own_scales * torch.randn(_CLASS_AXIS_COUNT, width)
        deviations = torch.randn(count, width) + torch.randn(count, _CLASS_AXIS_COUNT) @ axes
        classes.append(scales * (deviations + 0.3 * torch.randn(width)))
    train, test = (
        Split(part.flatten(0, 1), torch.arange(class_count).repeat_interleave(part.shape[1]))
        for part in torch.stack(classes).split([image_count, _TEST_IMAGE_COUNT], dim=1)
    )
    return train, test


def train_rows(linear: LinearHead, task: Split) -> None:
    """Train the rows of `task`'s classes in `linear`, as a task's epochs would."""
    classes, targets = task.labels.unique(return_inverse=True)
    optimizer = torch.optim.SGD(linear.parameters(), 0.01, momentum=0.9)
    for batch in torch.randint(len(targets), (_LINEAR_STEP_COUNT, 64)):
        optimizer.zero_grad()
        F.cross_entropy(linear(task.features[batch])[:, classes], targets[batch]).backward()
        optimizer.step()


def measure_head(
    settings: HeadSettings, train: Split, test: Split, task_count: int
) -> dict[str, float]:
    """Return the times, the size and the final accuracy of a head over `task_count` tasks."""
    linear = LinearHead(train.features.shape[1])
    prompts: Any = SimpleNamespace(width=linear.width)
    head = find_head(settings.head).build(prompts, settings, linear)
    model = SimpleNamespace(head=head, calibration=Calibration(), known_classes=set())
    wall_s, cpu_s = [], []
    for classes in train.labels.unique().tensor_split(task_count):
        task = Split(*(field[torch.isin(train.labels, classes)] for field in train))
        model.known_classes |= set(classes.tolist())
        for each in (linear, head):
            each.add_classes(classes.tolist())
        train_rows(linear, task)
        strategy = SimpleNamespace(model=model, task_features=GivenFeatures(task, model))
        start_time, start_cpu_time = perf_counter(), process_time()
        for plugin in (CalibrationPlugin(), ClassStatisticsPlugin()):
            plugin.after_training_exp(strategy)
        wall_s.append(perf_counter() - start_time)
        cpu_s.append(process_time() - start_cpu_time)
    predictions = torch.cat([head(batch).argmax(dim=1) for batch in test.features.split(256)])
    return {
        "All tasks, s": sum(wall_s),
        "CPU s": sum(cpu_s),
        "Last task, s": wall_s[-1],
        "Last task, CPU s": cpu_s[-1],
        "MB": sum(tensor.nbytes for tensor in head.state_dict().values()) / 1e6,
        "Accuracy": 100 * (predictions == test.labels).double().mean().item(),
    }


@click.command()
@click.argument("heads", nargs=-1, required=True)
@click.option("--classes", "class_count", default=100, show_default=True)
@click.option("--images", "image_count", default=50, show_default=True, help="Of each class.")
@click.option("--width", default=768, show_default=True)
@click.option("--tasks", "task_count", default=10, show_default=True)
@click.option(
    "--features",
    "path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Replaces the synthetic features: safetensors with train.features, train.labels, "
    "test.features and test.labels.",
)
@click.option("--seed", default=0, show_default=True)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE")
def main(
    heads: tuple[str, ...],
    class_count: int,
    image_count: int,
    width: int,
    task_count: int,
    path: Path | None,
    seed: int,
    assignments: tuple[str, ...],
) -> None:
    """Fit each of HEADS to the same features, task by task."""
    torch.manual_seed(seed)
    if path is None:
        train, test = draw_splits(class_count, image_count, width)
    else:
        tensors = safetensors.torch.load_file(path)
        train, test = (
            Split(tensors[f"{name}.features"], tensors[f"{name}.labels"])
            for name in ("train", "test")
        )
    overrides = dict(map(parse_assignment, assignments))
    for index, name in enumerate(heads):
        torch.manual_seed(seed)
        figures = measure_head(HeadSettings(head=name, **overrides), train, test, task_count)
        if index == 0:
            click.echo(f"| Head | {' | '.join(figures)} |\n|---|{'---:|' * len(figures)}")
        click.echo(f"| `{name}` | {' | '.join(f'{value:.2f}' for value in figures.values())} |")


if __name__ == "__main__":
    main()
