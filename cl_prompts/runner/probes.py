"""Timings of a few passes and steps, from which a run's duration is extrapolated."""

import copy
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_prompts.backbones.kernels.int8 import enable_int8
from cl_prompts.model import PromptedClassifier
from cl_prompts.prompts import LowRankPrompts
from cl_prompts.strategies import PromptStrategy
from cl_prompts.training.optimizer import build_optimizer
from cl_prompts.utils.cost import Cost

_MAX_REPEATED_S = 0.1  # a faster call is timed twice, as its time is noisy
_CPU_MATRIX_SIZE, _ACCELERATOR_MATRIX_SIZE = 512, 4096


class StepTimes(NamedTuple):
    """The seconds of a training step."""

    image_s: float  # for each image's forward and backward pass
    overhead_s: float  # for the rest, such as the optimizer and a text tower


def measure_seconds(function: Callable[[], Tensor]) -> float:
    """Return the time of `function`, until its result is on the host."""
    seconds = math.inf
    for _ in range(2):
        start_time = perf_counter()
        function().sum().item()
        if (seconds := min(seconds, perf_counter() - start_time)) > _MAX_REPEATED_S:
            break
    return seconds


@torch.no_grad()
def measure_image_seconds(function: Callable[[Tensor], Tensor], images: Tensor) -> float:
    """Return the time of `function` for each of `images`."""
    function(images[:1])  # the first pass also packs weights and fills caches
    return measure_seconds(lambda: function(images)) / len(images)


def measure_tower_seconds(model: PromptedClassifier, images: Tensor) -> float:
    """Return the time for each of `images` of an evaluation pass with no prompt."""
    with enable_int8(model.int8_evaluation):
        return measure_image_seconds(lambda x: model.tower(model.tower.embed_images(x)), images)


def copy_model(
    model: PromptedClassifier, labels: Sequence[int], adapted_count: int
) -> PromptedClassifier:
    """Return a copy of `model` in a task of `labels`, which is the last of `adapted_count` more."""
    shared = {} if model.tower.is_trainable else {id(model.tower): model.tower}
    model = copy.deepcopy(model, shared)
    for _ in range(max(1, adapted_count)):
        model.start_task(labels, adapts=adapted_count > 0)
    return model


def measure_prompted_seconds(model: PromptedClassifier, images: Tensor) -> float | None:
    """Return the time for each of `images` of a prompted pass, or None if it is the tower's."""
    head = model.eval().head
    is_merged = model.has_fixed_features or isinstance(model.prompts, LowRankPrompts)
    if is_merged and not head.reads_image:
        return None

    def encode(batch: Tensor) -> Tensor:
        query = None if model.has_fixed_features else batch.new_ones(len(batch), model.tower.width)
        features = model.encode(batch, query)[0]
        return head(features) if head.reads_image else features

    pass_count = 1 + head.count_added_passes(model.adapted_task_count)
    return measure_image_seconds(encode, images) / pass_count


@torch.enable_grad()
def measure_step(strategy: PromptStrategy, model: PromptedClassifier, images: Tensor) -> StepTimes:
    """Train `model`, a result of `copy_model`, on the micro-batch `images`, and time that."""
    optimizer, classes = build_optimizer(model.train(), strategy.settings), model.task_classes[-1]
    labels = torch.full((len(images),), classes[0], device=images.device)
    class_mask = torch.zeros(max(model.known_classes) + 1, dtype=torch.bool, device=images.device)
    class_mask[classes] = True
    pass_times: list[float] = []

    def run_step(count: int) -> Tensor:
        with model.training_head.open_step(class_mask):
            start_time = perf_counter()
            features, queries = encoded = model.encode(images[:count])
            logits, batch = model.classify(features), (images[:count], labels[:count])
            loss = model.compute_image_loss(batch, encoded, logits, class_mask)
            # Label 0 is valid also for a head that scores only the task's classes.
            loss = loss + F.cross_entropy(logits.clamp_min(-100), torch.zeros_like(batch[1]))
            if loss.requires_grad:
                loss.backward()
            loss.item()
            pass_times.append(perf_counter() - start_time)
        if isinstance(penalty := model.prompts.loss(queries), Tensor) and penalty.requires_grad:
            penalty.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().clone()

    run_step(1)  # the first step also packs weights and allocates the optimizer's state
    step_s, pass_s = measure_seconds(lambda: run_step(len(images))), min(pass_times[1:])
    return StepTimes(pass_s / len(images), max(0, step_s - pass_s))


@torch.enable_grad()
def convert_to_seconds(cost: Cost, device: torch.device) -> float:
    """Return the time of `cost` on `device`, from a matrix product and a small layer's step."""
    size = _ACCELERATOR_MATRIX_SIZE if device.type == "cuda" else _CPU_MATRIX_SIZE
    matrix, weight = torch.ones(size, size, device=device), torch.ones(64, 64, device=device)
    optimizer = torch.optim.SGD([weight.requires_grad_()], lr=0.01, momentum=0.9)
    labels = torch.zeros(64, dtype=torch.long, device=device)

    def run_step() -> Tensor:
        optimizer.zero_grad()
        F.cross_entropy(matrix[:64, :64] @ weight, labels).backward()
        optimizer.step()
        return weight.detach()

    flop_s = measure_seconds(lambda: matrix @ matrix) / (2 * size**3)
    return cost.flop_count * flop_s + cost.step_count * measure_seconds(run_step)
