"""S-Prompts (Wang et al., NeurIPS 2022), in its ViT form."""

from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cl_prompts.backbones import Tower
from cl_prompts.heads.base import pad_rows
from cl_prompts.prompts import uniform
from cl_prompts.prompts.clustering import cluster_features
from cl_prompts.prompts.task_prompts import TaskPrompts, TaskRouter
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.types import declare


class SPromptsSettings(Settings):
    """S-Prompts."""

    SIZE_LIMITS: ClassVar = {("prompt_length", "tasks"): types.MAX_POOL_TOKEN_COUNT}

    prompt_length: types.PromptLength = declare("Input tokens for each task")
    centroids_per_task: Annotated[int, Field(gt=0, le=1000)] = declare(
        "The k-means centroids by which a task is selected"
    )


class CentroidRouter(TaskRouter):
    """Selects the task of the centroid nearest to the normalized query, by L1 distance."""

    centroids: Tensor  # [tasks, centroids, width]
    has_centroid: Tensor  # [tasks, centroids]

    def __init__(self, width: int, centroid_count: int) -> None:
        super().__init__()
        self.register_buffer("centroids", torch.zeros(0, centroid_count, width))
        self.register_buffer("has_centroid", torch.zeros(0, centroid_count, dtype=torch.bool))

    def grow(self, count: int) -> None:
        super().grow(count)
        self.centroids = pad_rows(self.centroids, self.task_count)
        self.has_centroid = pad_rows(self.has_centroid, self.task_count)

    def fit(self, queries: Tensor, labels: Tensor) -> None:
        clusters = cluster_features([F.normalize(queries, dim=1)], self.centroids.shape[1])
        self.centroids[-1], self.has_centroid[-1] = clusters.means[0], clusters.counts[0] > 0

    def infer_tasks(self, query: Tensor) -> Tensor:
        distances = (F.normalize(query, dim=1)[:, None, None] - self.centroids).abs().sum(dim=3)
        return distances.masked_fill(~self.has_centroid, torch.inf).amin(dim=2).argmin(dim=1)


class SPrompts(TaskPrompts):
    """Independent input tokens for each task."""

    def __init__(self, tower: Tower, *, prompt_length: int, centroids_per_task: int) -> None:
        super().__init__(tower)
        bound = tower.width**-0.5
        self.add_pool(
            CentroidRouter(tower.width, centroids_per_task),
            blocks=[0],
            length=prompt_length,
            per_task=True,
            location="tokens",
            start=uniform(-bound, bound),
        )


method = Method(prompts=SPrompts, settings=SPromptsSettings)
