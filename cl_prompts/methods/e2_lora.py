"""E²-LoRA (ICML 2026)."""

from functools import partial
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.func import functional_call

from cl_prompts.backbones import Adapter, Insertions, NormReset, Tower
from cl_prompts.backbones.insertions import list_insertions
from cl_prompts.heads import UNKNOWN_LOGIT, Head
from cl_prompts.prompts import ComponentPool, Factors, LowRankPrompts, TaskData, TrainingPass
from cl_prompts.prompts.basis_pool import BasisPool
from cl_prompts.prompts.placement import Placement
from cl_prompts.prompts.task import Layer
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.types import LayerSite, declare
from cl_prompts.utils.cost import Cost
from cl_prompts.utils.devices import convert_to_float64

_SITES: tuple[LayerSite, ...] = "qkv", "mlp_hidden"
_TEMPERATURE = 2.0


class E2LoraSettings(Settings):
    """E²-LoRA."""

    UPDATABLE: ClassVar = {"distillation_weight", "pca_images"}

    distillation_weight: NonNegativeFloat = declare(
        "The weight of the KL divergence from the earlier tasks' model, over their classes"
    )
    pca_images: types.Count = declare("The most images whose tokens rank a task's components")


class E2LoraPrompts(LowRankPrompts):
    """A `BasisPool` on each fused projection and first MLP layer, with the final norm reset."""

    def __init__(self, tower: Tower, *, distillation_weight: float, pca_images: int) -> None:
        super().__init__(tower)
        self.distillation_weight, self.pca_images = distillation_weight, pca_images
        self._task_count, self._is_observing = 0, False
        for block in range(len(tower.blocks)):
            for site in _SITES:
                self.pools[f"{block}_{site}"] = pool = BasisPool(*self._get_site_widths(site))
                self.placements.append(Placement((block,), site, pool.width, False, 0.0))

    def split_factors(self, pool: ComponentPool) -> tuple[Factors, Factors]:
        return cast(BasisPool, pool).split_factors()

    def build_adapter(self, site: LayerSite, factors: Factors) -> Adapter:
        # The rank exceeds the input width, so the product of the factors is cheaper to apply.
        weight = factors.components.T @ factors.keys
        return Adapter(site, partial(_apply_weight, weight), self._is_observing)

    def start_task(self) -> None:
        if self._task_count:
            for pool in self._list_basis_pools():
                pool.freeze_components()
        self._task_count += 1
        super().start_task()

    def prepare_task(self, task: TaskData) -> None:
        if self._task_count > 1:
            for pool in self._list_basis_pools():
                pool.reallocate(pool.width * (self._task_count - 1) // self._task_count)
            self.reset_updates()

    def finish_task(self, task: TaskData) -> None:
        sums: dict[Layer, Any] = {}

        def add_tokens(layer: Layer, tokens: Tensor) -> None:
            # With a leading 1, one product gives the count, the sum and the second moment.
            rows = F.pad(convert_to_float64(tokens.flatten(0, 1)), (1, 0), value=1)
            sums[layer] = rows.T @ rows + sums.get(layer, 0)

        layers = [(block, site) for block, site, _ in self.list_layers()]
        self._is_observing = True
        try:
            task.observe_inputs(layers, add_tokens, self.pca_images)
        finally:
            self._is_observing = False
        for layer, pool in zip(layers, self._list_basis_pools(), strict=True):
            moments = sums[layer] / sums[layer][0, 0]
            pool.rotate_active(moments[1:, 1:] - moments[1:, :1] @ moments[:1, 1:])
        super().finish_task(task)

    def count_hook_passes(self, image_count: int) -> int:
        return min(image_count, self.pca_images)

    def estimate_hook_cost(self, image_count: int, class_count: int, known_count: int) -> Cost:
        row_count = self.count_hook_passes(image_count) * cast(int, self._token_count)
        return Cost(
            sum(
                self.width**2 * (4 * row_count + 30 * self.width + 2000)
                + 40 * self.width * pool.width**2
                for pool in self._list_basis_pools()
            )
        )

    def count_loss_passes(self, adapted_count: int) -> int:
        return int(adapted_count > 0 and self.distillation_weight > 0)

    def forward(self, query: Tensor) -> Insertions:
        return self._add_norm_reset(super().forward(query))

    def compute_image_loss(self, batch: TrainingPass) -> Tensor | float:
        if self._task_count < 2 or not self.distillation_weight:
            return 0.0
        with torch.no_grad():
            insertions = self._add_norm_reset(self.get_weight_updates())
            teacher_features = batch.tower(batch.tower.embed_tokens(batch.images), insertions)
        head = cast(Head, batch.evaluation_head)
        if not head.needs_training_head:  # then its logits are not on the linear head's scale
            head = cast(Head, batch.head)
        frozen = {name: parameter.detach() for name, parameter in head.named_parameters()}
        student, teacher = (
            (functional_call(head, frozen, features) / _TEMPERATURE)
            .masked_fill(batch.class_mask, UNKNOWN_LOGIT)
            .log_softmax(dim=1)
            for features in (batch.features, teacher_features)
        )
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return self.distillation_weight * _TEMPERATURE**2 * divergence

    def _add_norm_reset(self, insertions: Insertions) -> Insertions:
        last = self._block_count - 1
        return {**insertions, last: [*list_insertions(insertions, last), NormReset()]}

    def _list_basis_pools(self) -> list[BasisPool]:
        return cast(list[BasisPool], self.list_pools())


def _apply_weight(weight: Tensor, tokens: Tensor) -> Tensor:
    return F.linear(tokens, weight.to(tokens.dtype))


method = Method(prompts=E2LoraPrompts, settings=E2LoraSettings)
