"""A scenario as an Avalanche benchmark."""

from itertools import accumulate, batched, chain
from typing import Any

from avalanche.benchmarks import (
    CLScenario,
    EagerCLStream,
    benchmark_from_datasets,
    with_classes_timeline,
)
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.scenarios.task_aware import with_task_labels

from cl_prompts import recipes
from cl_prompts.data.bit_depth import infer_pixel_max
from cl_prompts.data.collection import Sample, read_collection
from cl_prompts.data.loading.pipeline import ImagePipeline
from cl_prompts.scenarios.dataset import DatasetSource, ImageDataset
from cl_prompts.scenarios.tasks import Scenario, split_into_tasks
from cl_prompts.settings import Settings
from cl_prompts.utils.io import StrPath


def load_benchmark(
    scenario: str,
    *,
    image_size: int = 224,
    seed: int = 0,
    data: StrPath | None = None,
    download: bool = True,
    strategy: str = "coda",
    **settings: Any,
) -> CLScenario:
    """Return the recipe `scenario` as a benchmark for any Avalanche strategy, with `class_names`.

    Args:
        strategy: The recipe whose training transform applies where the scenario sets none.
        seed, data, download, settings: As `run` takes them, such as `tasks=5` or `shots=10`.
    """
    resolved = recipes.resolve_settings(strategy, scenario, settings | {"image_size": image_size})
    collection = read_collection(resolved.dataset, data, download)
    pixel_max = infer_pixel_max(collection.largest_value, resolved.pixel_max)
    resolved = resolved.model_copy(update={"pixel_max": pixel_max})
    return make_benchmark(split_into_tasks(collection, resolved, seed), resolved, image_size)


def make_benchmark(scenario: Scenario, settings: Settings, image_size: int) -> CLScenario:
    """Return the tasks of `scenario` as streams, with the transforms of `settings`.

    An online scenario's training stream has mini-batches, which show no task boundary.
    """
    pipelines = {
        "train": ImagePipeline(image_size, settings, settings),
        "eval": ImagePipeline(image_size, settings),
    }

    def build_datasets(tasks: list[list[Sample]], group: str) -> list[ImageDataset]:
        datasets = []
        for samples, first_id in zip(tasks, accumulate(map(len, tasks), initial=0), strict=False):
            datasets.append(ImageDataset.build(DatasetSource(samples, pipelines, group), first_id))
            datasets[-1].class_names = scenario.class_names  # an experience has no benchmark
        return datasets

    if scenario.is_online:
        batches = [*map(list, batched(chain(*scenario.train), settings.batch_size))]
        experiences = [
            OnlineCLExperience(dataset=dataset, origin_experience=None)
            for dataset in build_datasets(batches, "train")
        ]
        test = benchmark_from_datasets(test=build_datasets([*filter(None, scenario.test)], "eval"))
        benchmark = CLScenario([EagerCLStream("train", experiences), test.test_stream])
    else:
        train = build_datasets(scenario.train, "train")
        benchmark = benchmark_from_datasets(train=train, test=build_datasets(scenario.test, "eval"))
        benchmark = with_classes_timeline(benchmark)
    benchmark = with_task_labels(benchmark)
    benchmark.class_names = scenario.class_names
    return benchmark
