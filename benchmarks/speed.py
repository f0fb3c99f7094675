"""The speed of a strategy against baselines: python -m benchmarks.speed [STRATEGY]

Each implementation has its own process, so that peak memory is measured separately. They run in
alternation, so that system noise affects all equally. Images are in memory: loading is not timed.
"""

import pkgutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from statistics import median
from time import perf_counter

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from cl_prompts import recipes
from cl_prompts.backbones import load_backbone
from cl_prompts.reporting.console import format_columns
from cl_prompts.utils import devices

CLASS_COUNT = 10
TASK_COUNT = 10
PHASES = ("train", "evaluate", "evaluate again")


def read_clock(device: torch.device) -> float:
    """Return the time in seconds, once `device` is idle."""
    torch.get_device_module(device).synchronize()
    return perf_counter()


class StrategyRunner:
    """The public strategy. Its time is that of a task's second step, with all plugins."""

    def __init__(
        self, name: str, backbone: str, device: torch.device, batch_size: int, fast: bool = False
    ) -> None:
        # Imported here, so that Avalanche does not count towards an external baseline's memory.
        from avalanche.core import SupervisedPlugin
        from avalanche.logging import BaseLogger
        from avalanche.training.plugins import EvaluationPlugin

        from cl_prompts.plugins.calibration import CalibrationPlugin
        from cl_prompts.strategies import load_strategy

        epoch_timer, self.epoch_times = SupervisedPlugin(), []
        epoch_timer.after_training_epoch = lambda _: self.epoch_times.append(read_clock(device))
        self.strategy = load_strategy(
            name,
            backbone=load_backbone(backbone, device=device),
            head="linear",
            cosine_scale=None,
            fast=fast,
            train_epochs=2,
            plugins=[epoch_timer],
            train_mb_size=batch_size,
            workers=0,
            evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
        )
        self.strategy.plugins = [
            p for p in self.strategy.plugins if not isinstance(p, CalibrationPlugin)
        ]
        # Otherwise `coda-plus` would not adapt to so small a task.
        self.strategy.model.prompts.allows_adaptation = lambda *counts: True

    def set_batch(self, images: Tensor, labels: Tensor) -> None:
        from avalanche.benchmarks import benchmark_from_datasets
        from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute

        targets = DataAttribute(labels.tolist(), "targets")
        dataset = AvalancheDataset([TensorDataset(images, labels)], data_attributes=[targets])
        self.benchmark = benchmark_from_datasets(train=[dataset], test=[dataset])

    def train(self) -> float:
        self.strategy.train(self.benchmark.train_stream)
        return self.epoch_times[-1] - self.epoch_times[-2]

    def evaluate(self) -> None:
        self.strategy.eval(self.benchmark.test_stream)


class BaselineRunner:
    """A model in a minimal loop. `is_tuned` freezes it, evaluates with no_grad and tries bf16."""

    def __init__(
        self, name: str, backbone: str, device: torch.device, factory: str, is_tuned: bool
    ) -> None:
        self.model, trained = pkgutil.resolve_name(factory)(name, backbone, CLASS_COUNT)
        self.model.to(device)
        if is_tuned:
            self.model.requires_grad_(False)
        self.optimizer = torch.optim.Adam([parameter.requires_grad_() for parameter in trained])
        bf16 = is_tuned and devices.choose_precision("auto", device) == "bf16"
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16)
        self.device, self.is_tuned = device, is_tuned

    def set_batch(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def train(self) -> None:
        with self.autocast:
            logits = self.model.train()(self.images.to(self.device))
            loss = F.cross_entropy(logits, self.labels.to(self.device))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def evaluate(self) -> None:
        with self.autocast, torch.set_grad_enabled(not self.is_tuned):
            self.model.eval()(self.images.to(self.device))


runner: StrategyRunner | BaselineRunner  # one per worker process


def initialize_worker(
    runner_class: type[StrategyRunner | BaselineRunner], *arguments: object
) -> None:
    """Construct this process's `runner` from `arguments`."""
    global runner
    runner = runner_class(*arguments)


def time_round(
    device: torch.device, batch_size: int, image_size: int, phases: Sequence[str]
) -> dict[str, float]:
    """Return the seconds for each of `phases` on a new random batch, and the peak memory in MB."""
    images = torch.rand(batch_size, 3, image_size, image_size)
    runner.set_batch(images, torch.arange(batch_size) % CLASS_COUNT)
    measured = {}
    for phase in phases:
        start_time = perf_counter()
        own_seconds = getattr(runner, phase.split()[0])()
        measured[phase] = own_seconds or read_clock(device) - start_time
    return measured | {"memory": devices.get_peak_memory_mb(device)}


def summarize_rounds(timings: list[dict[str, float]], batch_size: int) -> list[float]:
    """Return images per second, then memory. Task i is evaluated TASK_COUNT - i times in a run."""
    times = [median(each[phase] for each in timings) for phase in PHASES if phase in timings[0]]
    if len(times) == len(PHASES):
        _, first, again = times
        repeats = (TASK_COUNT - 1) / 2
        times.append((first + repeats * again) / (1 + repeats))
    return [*(batch_size / seconds for seconds in times), timings[-1]["memory"]]


@click.command(help=__doc__)
@click.argument("strategy", default="coda")
@click.option("--train-only", is_flag=True)
@click.option("--backbone", default="vit_base_patch16_224.augreg_in21k_ft_in1k")
@click.option("--image-size", default=224, help="The backbone's native input size.")
@click.option("--batch-size", default=16)
@click.option("--rounds", default=3, help="Timed rounds after a warm-up.")
@click.option("--device", "device_name", default="auto")
@click.option(
    "--baseline",
    "factories",
    metavar="MODULE:FUNCTION",
    multiple=True,
    default=["benchmarks.plain:build"],
    help="A function like `plain.build`. Ratios are to the first.",
)
def main(
    strategy: str,
    train_only: bool,
    backbone: str,
    image_size: int,
    batch_size: int,
    rounds: int,
    device_name: str,
    factories: tuple[str, ...],
) -> None:
    device = devices.choose_device(device_name)
    runners: dict[str, tuple[object, ...]] = {}
    for factory in factories:
        name = factory.partition(":")[0].rpartition(".")[2]
        runners[name] = BaselineRunner, strategy, backbone, device, factory, False
        runners[f"{name}, tuned"] = BaselineRunner, strategy, backbone, device, factory, True
    runners["clprompts"] = StrategyRunner, strategy, backbone, device, batch_size
    if recipes.resolve_settings(strategy, "folder", {}).FAST:
        runners["clprompts --fast"] = StrategyRunner, strategy, backbone, device, batch_size, True

    phases = PHASES[:1] if train_only else PHASES
    timings: dict[str, list[dict[str, float]]] = {name: [] for name in runners}
    with ExitStack() as stack:
        context = get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, context, initialize_worker, arguments))
            for name, arguments in runners.items()
        }
        for _ in range(1 + rounds):
            for name, process in processes.items():
                future = process.submit(time_round, device, batch_size, image_size, phases)
                timings[name].append(future.result())

    results = {name: summarize_rounds(each[1:], batch_size) for name, each in timings.items()}
    reference = next(iter(results.values()))
    whole_run = [] if train_only else [f"evaluate {TASK_COUNT} tasks"]
    rows = [("Images a second", *phases, *whole_run, "peak MB")]
    for name, values in results.items():
        pairs = zip(values, reference, strict=True)
        rows.append((name, *(f"{x:.{0 if x > 100 else 2}f} ({x / y:.2f}x)" for x, y in pairs)))
    precision = devices.choose_precision("auto", device)
    click.echo(
        f"{strategy} on {backbone}, batch {batch_size}, "
        f"{device} in {precision}, torch {torch.__version__}"
    )
    click.echo(format_columns(rows))


if __name__ == "__main__":
    main()
