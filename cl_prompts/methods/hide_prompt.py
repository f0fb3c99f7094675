"""HiDe-Prompt (Wang et al., NeurIPS 2023)."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from cl_prompts.backbones import Tower
from cl_prompts.heads.base import UNKNOWN_LOGIT, pad_rows
from cl_prompts.prompts import TaskData, TrainingPass, copied, uniform
from cl_prompts.prompts.alignment import CENTROID_COUNT
from cl_prompts.prompts.selector import ClassifierRouter
from cl_prompts.prompts.task_prompts import TaskPrompts
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.types import declare
from cl_prompts.utils.cost import Cost

_TEMPERATURE = 0.8


class HidePromptSettings(Settings):
    """HiDe-Prompt."""

    SIZE_LIMITS: ClassVar = {
        ("prompt_length", "prompt_blocks", "tasks"): types.MAX_POOL_TOKEN_COUNT
    }

    prompt_length: types.PrefixLength = declare("Tokens in each task's prefix")
    prompt_blocks: types.Blocks = declare("The blocks of that prefix")
    prompt_momentum: types.FractionOrZero = declare("The weight of the earlier prefixes' mean")
    contrastive_weight: NonNegativeFloat = declare("The weight of the loss against old centroids")
    selector_epochs: types.EpochCount = declare("The task selector's epochs over a task's queries")


class HidePrompts(TaskPrompts):
    """A prefix for each task, whose features are kept apart from earlier tasks' centroids."""

    needs_whole_batch = True
    keeps_task_features = True
    centroids: Tensor  # [the router's entries, centroids, width], of the prompted features
    has_centroid: Tensor  # [entries, centroids]

    def __init__(
        self,
        tower: Tower,
        *,
        prompt_length: int,
        prompt_blocks: Sequence[int],
        prompt_momentum: float,
        contrastive_weight: float,
        selector_epochs: int,
    ) -> None:
        super().__init__(tower)
        self.contrastive_weight = contrastive_weight
        self.register_buffer("centroids", torch.zeros(0, CENTROID_COUNT, tower.width))
        self.register_buffer("has_centroid", torch.zeros(0, CENTROID_COUNT, dtype=torch.bool))
        self.add_pool(
            ClassifierRouter(tower.width, momentum=prompt_momentum, epoch_count=selector_epochs),
            blocks=prompt_blocks,
            length=prompt_length,
            per_task=True,
            start=copied(uniform(-1, 1)),
        )

    def add_classes(self, labels: Sequence[int]) -> None:
        cast(ClassifierRouter, self.router).add_classes(labels)
        self.centroids = pad_rows(self.centroids, len(self.centroids) + len(labels))
        self.has_centroid = pad_rows(self.has_centroid, len(self.centroids))

    def estimate_hook_cost(self, image_count: int, class_count: int, known_count: int) -> Cost:
        router = cast(ClassifierRouter, self.router)
        return router.estimate_fit_cost(image_count, known_count - class_count)

    def compute_image_loss(self, batch: TrainingPass) -> Tensor:
        """Each centroid and each image must be more similar to itself than to any other."""
        rows = torch.cat([self.centroids.flatten(0, 1), batch.features])
        is_used = F.pad(self.has_centroid.flatten(), (0, len(batch.features)), value=True)
        logits = (rows @ rows.T / _TEMPERATURE).masked_fill(~is_used, UNKNOWN_LOGIT)
        losses = -logits.log_softmax(dim=1).diagonal()
        return self.contrastive_weight * (losses * is_used).sum() / is_used.sum()

    @torch.no_grad()
    def finish_task(self, task: TaskData) -> None:
        router, components = cast(ClassifierRouter, self.router), self.list_pools()[0].components
        rows = components()
        components.groups[-1].copy_(router.compute_training_weights(rows)[0] @ rows)
        with router.select_newest_task():
            entries, clusters = router.cluster_task(task.get_features(), task.labels)
        self.centroids[entries], self.has_centroid[entries] = clusters.means, clusters.counts > 0


method = Method(prompts=HidePrompts, settings=HidePromptSettings)
