"""CODA-Prompt's pool as low-rank components, orthogonal to what earlier tasks' features need."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, cast

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from cl_prompts.backbones import Tower
from cl_prompts.prompts import Factors, LinearRouter, LowRankPrompts, TaskData, zeros
from cl_prompts.prompts.initializers import kaiming_uniform
from cl_prompts.prompts.pool import ComponentPool
from cl_prompts.prompts.sensitivity import Moment, measure_moments
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.speed import INT8_THROUGHOUT
from cl_prompts.settings.types import LayerSite, declare
from cl_prompts.utils.cost import Cost

_MOMENT_IMAGE_COUNT = 64

LinearSite = Literal["query", "key", "value", "attention_output", "mlp_hidden", "mlp_output"]


class CodaLoraSettings(Settings):
    """`coda-lora`."""

    FAST: ClassVar = INT8_THROUGHOUT
    UPDATABLE: ClassVar = {"ortho_weight", "prior_images"}
    SIZE_LIMITS: ClassVar = {("rank", "max_groups"): 4096}

    rank: types.ComponentCount = declare("Components in a group, which one task trains")
    max_groups: Annotated[int, Field(ge=2)] = declare(
        "Groups in a pool. A full pool is compressed by one group before each task"
    )
    sites: Annotated[list[LinearSite], Field(min_length=1)] = declare(
        "The adapted layers of every block. A gated MLP has no `mlp_*` sites, which are skipped"
    )
    ortho_weight: NonNegativeFloat = declare(
        "The weight of earlier images' squared feature movement, for a task of two classes"
    )
    prior_images: NonNegativeFloat = declare(
        "The penalty also covers the task's own images, counted as this many earlier ones"
    )
    moment_rank: types.ComponentCount = declare("Stored axes of each layer's input moment")


class _SiteMoments(nn.Module):
    """The sum of `Moment` over all earlier images, for one site of every block."""

    axes: Tensor  # [blocks, rank, width]
    residual: Tensor  # [blocks, width]

    def __init__(self, block_count: int, rank: int, width: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(block_count, min(rank, width), width))
        self.register_buffer("residual", torch.zeros(block_count, width))

    def get_moment(self, block: int | slice) -> Moment:
        return Moment(self.axes[block], self.residual[block])

    def compute_sum(self, matrices: Sequence[Tensor], weight: float) -> Moment:
        """Return the stored moments plus `weight` times each block's entry of `matrices`."""
        sums = (self.get_moment(i).to_dense() + weight * m for i, m in enumerate(matrices))
        parts = (Moment.truncate(matrix, self.axes.shape[1]) for matrix in sums)
        return Moment(*map(torch.stack, zip(*parts, strict=True)))


class CodaLoraPrompts(LowRankPrompts):
    """Trains a group a task, with a penalty on how far it would move earlier images' features."""

    def __init__(
        self,
        tower: Tower,
        *,
        rank: int,
        max_groups: int,
        sites: Sequence[LayerSite],
        ortho_weight: float,
        prior_images: float,
        moment_rank: int,
    ) -> None:
        super().__init__(tower)
        self.rank, self.max_groups = rank, max_groups
        self.ortho_weight, self.prior_images = ortho_weight, prior_images
        self.moments = nn.ModuleDict()
        self._blocks = range(len(tower.blocks))
        self._penalty_moments: dict[LayerSite, Moment] = {}  # only while a task trains
        self._is_full = False
        available = [site for site in sites if site in self._site_widths]
        for site in dict.fromkeys(available or sites):  # with none, the error names the first
            width = self.get_input_width(site)
            self.moments[site] = _SiteMoments(len(self._blocks), moment_rank, width)
            for block in self._blocks:
                self.add_pool(
                    LinearRouter(width), blocks=[block], location=site, size=rank, start=zeros
                )

    def allows_adaptation(self, class_count: int, step_count: int, adapted_count: int) -> bool:
        return class_count > 1  # the cross-entropy over one class has no gradient

    def get_max_batch_count(self, class_count: int) -> int:
        # Few classes are separated at once. Further steps only undo that against the penalty.
        return max(1, class_count - 1) ** 3

    def start_task(self) -> None:
        group_count = len(self.list_pools()[0].components.groups)
        self._is_full = group_count == self.max_groups
        if 0 < group_count < self.max_groups:
            for pool in self.list_pools():
                pool.grow(self.rank)
        super().start_task()

    def prepare_task(self, task: TaskData) -> None:
        if self._is_full:
            for block, site, pool in self.list_layers():
                self._free_last_group(pool, self._get_site_moments(site).get_moment(block))
            self.reset_updates()
        # The loss is a mean over the images, and C classes need only C - 1 feature directions.
        weight = self.ortho_weight / (len(task.labels) * (len(task.labels.unique()) - 1))
        self._penalty_moments = {
            site: Moment(weight**0.5 * moment.axes, weight * moment.residual)
            for site, moment in self._add_task_moments(task, self.prior_images).items()
        }

    def finish_task(self, task: TaskData) -> None:
        super().finish_task(task)
        self._penalty_moments = {}
        for site, moment in self._add_task_moments(task, len(task.labels)).items():
            self._get_site_moments(site).load_state_dict(moment._asdict())

    def count_hook_passes(self, image_count: int) -> int:
        return 2 * min(image_count, _MOMENT_IMAGE_COUNT) * (1 + bool(self.prior_images))

    def estimate_hook_cost(self, image_count: int, class_count: int, known_count: int) -> Cost:
        # The outer products of each layer's inputs, then the truncation of its moment.
        row_count = self.count_hook_passes(image_count) * cast(int, self._token_count) + 3000
        widths = (self.get_input_width(site) for _, site, _ in self.list_layers())
        return Cost(sum(row_count * width**2 + 1e8 for width in widths))

    def loss(self, queries: Tensor) -> Tensor | float:
        total: Tensor | float = 0.0
        for site, moment in self._penalty_moments.items():
            pools = (pool for _, location, pool in self.list_layers() if location == site)
            keys, components = zip(*map(_get_last_group, pools), strict=True)
            total += moment.compute_movement(Factors(torch.stack(keys), torch.stack(components)))
        return total

    def _add_task_moments(self, task: TaskData, image_count: float) -> dict[LayerSite, Moment]:
        """Return each site's stored moments, plus those of `task` counted as `image_count`."""
        sites = cast(list[LayerSite], list(self.moments))
        if not image_count:
            return {site: self._get_site_moments(site).get_moment(slice(None)) for site in sites}
        widths = {(block, site): pool.width for block, site, pool in self.list_layers()}
        matrices = measure_moments(task, widths, _MOMENT_IMAGE_COUNT)
        return {
            site: self._get_site_moments(site).compute_sum(
                [matrices[block, site] for block in self._blocks], image_count
            )
            for site in sites
        }

    @torch.no_grad()
    def _free_last_group(self, pool: ComponentPool, moment: Moment) -> None:
        """Compress the update of `pool` into its other groups, and initialize the last again."""
        reduced = moment.reduce_rank(self.get_factors(pool), (self.max_groups - 1) * self.rank)
        matrices = cast(LinearRouter, pool.router).keys, pool.components
        for matrix, rows, start in zip(matrices, reduced, (kaiming_uniform, zeros), strict=True):
            values = [*rows.split(self.rank), start(self.rank, rows)]
            for group, value in zip(matrix.groups, values, strict=True):
                group.copy_(value)

    def _get_site_moments(self, site: LayerSite) -> _SiteMoments:
        return cast(_SiteMoments, self.moments[site])


def _get_last_group(pool: ComponentPool) -> Factors:
    return Factors(cast(LinearRouter, pool.router).keys.groups[-1], pool.components.groups[-1])


method = Method(prompts=CodaLoraPrompts, settings=CodaLoraSettings)
