"""InfLoRA (Liang and Li, CVPR 2024)."""

import math
from typing import Any, cast

import torch
from torch import Tensor

from cl_prompts.backbones import Tower
from cl_prompts.prompts import LinearRouter, LowRankPrompts, TaskData, zeros
from cl_prompts.prompts.subspaces import compute_principal_axes
from cl_prompts.prompts.task import Layer
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.types import LayerSite, declare
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import convert_to_float64
from cl_prompts.utils.errors import UserError

_SITES: tuple[LayerSite, ...] = "key", "value"


class InfLoraSettings(Settings):
    """InfLoRA."""

    rank: types.ComponentCount = declare("The rank of each task's update of a layer")
    energy_threshold: types.HoldoutFraction = declare(
        "The fraction of the first task's input energy that later tasks must not respond to"
    )
    threshold_tasks: types.Count | None = declare(
        "The task count over which that fraction rises towards 1. Unset: the run's", None
    )

    def get_prompt_options(self, task_count: int) -> dict[str, Any]:
        options = super().get_prompt_options(task_count)
        return options | {"threshold_tasks": self.threshold_tasks or task_count}


class InfLoraPrompts(LowRankPrompts):
    """Key and value pools whose router keys are fixed, and orthogonal to earlier tasks' inputs."""

    projectors: Tensor  # [blocks, width, width], onto the subspace of those inputs

    def __init__(
        self, tower: Tower, *, rank: int, energy_threshold: float, threshold_tasks: int
    ) -> None:
        super().__init__(tower)
        if rank > tower.width:
            raise UserError(f"rank={rank} exceeds the backbone's width, {tower.width}.")
        self.rank, self.energy_threshold = rank, energy_threshold
        self.threshold_tasks = threshold_tasks
        self.register_buffer("projectors", torch.zeros(len(tower.blocks), self.width, self.width))
        for block in range(len(tower.blocks)):
            for site in _SITES:
                router = LinearRouter(tower.width, zeros)
                self.add_pool(
                    router, blocks=[block], size=rank, per_task=True, location=site, start=zeros
                )

    def start_task(self) -> None:
        super().start_task()
        for pool in self.list_pools():
            pool.router.requires_grad_(False)

    def prepare_task(self, task: TaskData) -> None:
        axes = self._decompose_residuals(task)[1][:, :, : self.rank].float().to(self.projectors)
        # If the residual's rank is below `rank`, the other axes are arbitrary.
        keys = (axes - self.projectors @ axes).mT / math.sqrt(3)
        for block, _, pool in self.list_layers():
            cast(LinearRouter, pool.router).keys.groups[-1].copy_(keys[block])

    def finish_task(self, task: TaskData) -> None:
        task_index = len(self.list_pools()[0].components.groups) - 1
        progress = min(task_index, self.threshold_tasks - 1) / self.threshold_tasks
        max_residual = (1 - self.energy_threshold) * (1 - progress)
        fractions, axes = self._decompose_residuals(task)
        residuals = fractions.flip(1).cumsum(1).flip(1)  # before each axis is added
        if task_index == 0:  # the released code stops one axis short, but adds at least one
            residuals[:, 1:] -= fractions[:, 1:]
        added = (axes * (residuals > max_residual)[:, None]).float().to(self.projectors)
        self.projectors += added @ added.mT
        super().finish_task(task)

    def count_hook_passes(self, image_count: int) -> int:
        return 2 * image_count

    def estimate_hook_cost(self, image_count: int, class_count: int, known_count: int) -> Cost:
        row_count = 2 * image_count * cast(int, self._token_count) + 30 * self.width + 2000
        return Cost(2 * len(self.projectors) * row_count * self.width**2)

    def _decompose_residuals(self, task: TaskData) -> tuple[Tensor, Tensor]:
        """Decompose the part of each block's input moment that is outside its projector.

        Returns:
            The squared singular values [blocks, width] as fractions of the whole moment's, and
            the left singular vectors as columns [blocks, width, width].
        """
        layers: list[Layer] = [(block, "key") for block in range(len(self.projectors))]
        by_layer = task.compute_moments(layers)
        moments = convert_to_float64(torch.stack([by_layer[layer] for layer in layers]))
        residuals = moments - convert_to_float64(self.projectors) @ moments
        energies, axes = compute_principal_axes(residuals @ residuals.mT)
        return energies / moments.square().sum(dim=(1, 2))[:, None], axes


method = Method(prompts=InfLoraPrompts, settings=InfLoraSettings)
