"""Final accuracy and CPU time of strategies, as Markdown rows: python -m benchmarks.modern

Each argument is a strategy with its own settings, such as "coda-lora joint=true". Unlike
`clprompts run`, this evaluates only after the last task, and writes no file.
"""

from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import click
import torch
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin

from cl_prompts import recipes
from cl_prompts.cli.options import parse_assignment
from cl_prompts.laws.fixture import collect_logits
from cl_prompts.scenarios import load_benchmark
from cl_prompts.storage.restore import load_tower
from cl_prompts.strategies import build_strategy
from cl_prompts.utils.rng import SETUP_TASK_INDEX, seed_task_rng


def measure_accuracies(name: str, scenario: str, data: Path | None, **settings: Any) -> list[float]:
    """Train the strategy `name` with seed 0, and return each test task's accuracy in percent."""
    resolved = recipes.resolve_settings(name, scenario, settings)
    tower = load_tower(resolved, download=True)
    settings["image_size"] = tower.origin.image_size
    benchmark = load_benchmark(scenario, strategy=name, data=data, **settings)
    with seed_task_rng(0, SETUP_TASK_INDEX, tower.device):
        evaluator = EvaluationPlugin(loggers=[BaseLogger()])
        strategy = build_strategy(resolved, tower, len(benchmark.train_stream), evaluator=evaluator)
    for index, experience in enumerate(benchmark.train_stream):
        with seed_task_rng(0, index, tower.device):
            strategy.train(experience)
    accuracies = []
    for experience in benchmark.test_stream:
        predictions = collect_logits(strategy, experience).argmax(dim=1).cpu()
        is_correct = predictions == torch.tensor(list(experience.dataset.targets))
        accuracies.append(100 * is_correct.double().mean().item())
    return accuracies


@click.command(help=__doc__)
@click.argument("variants", nargs=-1, required=True)
@click.option("--scenario", default="folder")
@click.option("--data", type=click.Path(path_type=Path))
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True)
def main(
    variants: tuple[str, ...], scenario: str, data: Path | None, assignments: tuple[str, ...]
) -> None:
    click.echo("| Strategy | Final accuracy | First task | Last task | CPU seconds |")
    click.echo("|---|---|---|---|---|")
    for variant in variants:
        name, *own = variant.split()
        settings, start_time = dict(map(parse_assignment, [*assignments, *own])), process_time()
        row = measure_accuracies(name, scenario, data, **settings)
        seconds = process_time() - start_time
        click.echo(
            f"| `{variant}` | {fmean(row):.2f} | {row[0]:.1f} | {row[-1]:.1f} | {seconds:.0f} |"
        )


if __name__ == "__main__":
    main()
