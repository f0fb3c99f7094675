"""The Si-Blurry stream (Moon et al., ICCV 2023), and its division at the evaluations."""

import random
from collections.abc import Sequence
from itertools import batched, islice, pairwise

from cl_prompts.data.collection import Sample
from cl_prompts.settings import Settings
from cl_prompts.utils.errors import UserError

DEFAULT_TASK_COUNT = 5


def draw_blurry_tasks(
    samples: Sequence[Sample], class_count: int, settings: Settings, seed: int
) -> list[list[Sample]]:
    """Return the hidden tasks of `samples`, each shuffled. The lowest labels are the disjoint ones.

    Unlike in the authors' code, no class is dropped: those that rounding leaves over are blurry.
    """
    task_count, generator = settings.tasks or DEFAULT_TASK_COUNT, random.Random(seed)
    if task_count > len(samples):
        raise UserError(f"tasks={task_count} exceeds the {len(samples)} training images.")
    if settings.joint or settings.first_task_classes or settings.classes_per_task:
        raise UserError("split=si-blurry takes no joint, first_task_classes or classes_per_task.")

    def draw_sizes(total: int) -> list[int]:
        cuts = sorted(generator.randrange(max(1, total)) for _ in range(task_count - 1))
        return [stop - start for start, stop in pairwise([0, *cuts, total])]

    disjoint_count = _take_fraction(class_count, settings.disjoint_fraction)
    disjoint_count -= disjoint_count % task_count
    task_by_label = [
        task
        for count in (disjoint_count, class_count - disjoint_count)
        for task, size in enumerate(draw_sizes(count))
        for _ in range(size)
    ]
    disjoint, blurry = ([list[Sample]() for _ in range(task_count)] for _ in range(2))
    for sample in generator.sample(samples, len(samples)):  # so that a quota covers all classes
        group = disjoint if sample.label < disjoint_count else blurry
        group[task_by_label[sample.label]].append(sample)
    quotas = draw_sizes(_take_fraction(sum(map(len, blurry)), settings.blurry_fraction))
    pooled = [sample for task, quota in zip(blurry, quotas, strict=True) for sample in task[:quota]]
    pool = iter(generator.sample(pooled, len(pooled)))
    tasks = [
        [*disjoint[task], *blurry[task][quota:], *islice(pool, quota)]
        for task, quota in enumerate(quotas)
    ]
    return [generator.sample(task, len(task)) for task in tasks]


def split_at_evaluations(
    stream: Sequence[Sample], batch_size: int, eval_interval: int
) -> list[list[Sample]]:
    """Cut `stream` after each batch that reaches a multiple of `eval_interval` images."""
    segments: dict[int, list[Sample]] = {}
    for index, batch in enumerate(batched(stream, batch_size)):
        segments.setdefault(index * batch_size // eval_interval, []).extend(batch)
    return list(segments.values())


def _take_fraction(count: int, fraction: float) -> int:
    return int(round(count * fraction, 6))  # 100 * 0.29 is 28.999999999999996
