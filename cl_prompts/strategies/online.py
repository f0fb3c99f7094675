"""The grouping of an online stream's mini-batches into the tasks of a model."""

from dataclasses import dataclass
from typing import Any

from avalanche.benchmarks.scenarios.online import OnlineCLExperience

from cl_prompts.heads import Head
from cl_prompts.model import PromptedClassifier
from cl_prompts.prompts import LowRankPrompts, Prompts
from cl_prompts.utils.errors import UserError

DEFAULT_GROWTH_INTERVAL = 10_000


@dataclass
class TaskProgress:
    """The position of the current experience in its task.

    An ordinary experience is a whole task. Mini-batches form the tasks of their stream if it gives
    `access_task_boundaries`, and otherwise one task for each `growth_interval` images.

    Attributes:
        is_online: Whether the experience is a mini-batch.
        is_first: Whether it starts its task.
        image_count: The planned size of the task.
        remaining_count: The task's images after this experience.
    """

    growth_interval: int
    is_online: bool = False
    is_first: bool = True
    image_count: int = 0
    remaining_count: int = 0

    @property
    def is_last(self) -> bool:
        """Whether the experience ends its task."""
        return self.remaining_count <= 0

    def starts_task(self, experience: Any) -> bool:
        """Return whether `experience`, as the next one, would start a task."""
        if self.is_last or not isinstance(experience, OnlineCLExperience):
            return True
        return experience.access_task_boundaries and experience.is_first_subexp

    def advance(self, experience: Any) -> None:
        """Make `experience` the current one."""
        self.is_first = self.starts_task(experience)
        self.is_online = isinstance(experience, OnlineCLExperience)
        if self.is_first:
            self.image_count = self.remaining_count = self._count_task_images(experience)
        self.remaining_count -= len(experience.dataset)

    def _count_task_images(self, experience: Any) -> int:
        if not self.is_online:
            return len(experience.dataset)
        if experience.access_task_boundaries:
            return len(experience.origin_experience.dataset)
        return self.growth_interval


def validate_online_support(model: PromptedClassifier) -> None:
    """Raise `UserError` if a part of `model` must see all the images of a task together."""
    prompts, head = type(model.prompts), type(model.head)
    # Low-rank methods only estimate moments in these hooks, for which one mini-batch is a sample.
    fits_task = not issubclass(prompts, LowRankPrompts) and (
        prompts.prepare_task is not Prompts.prepare_task
        or prompts.finish_task is not Prompts.finish_task
    )
    if fits_task or head.start_task is not Head.start_task:
        raise UserError(
            f"{(prompts if fits_task else head).__name__} is fitted to all the images of each "
            "task, which an online stream does not provide. Use another strategy, such as "
            "coda-online, or a scenario with tasks."
        )
