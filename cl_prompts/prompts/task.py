"""What training shows to a method's hooks."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from cl_prompts.backbones import Tower
from cl_prompts.settings.types import LayerSite

Layer = tuple[int, LayerSite]  # a block's index and a site in it


class TaskData(Protocol):
    """The current task's training images, with no augmentation, under the current model."""

    labels: Tensor  # [images], on the CPU

    def get_features(self) -> Tensor:
        """Return the features [images, width]. They are cached until the hook returns."""

    def get_queries(self) -> Tensor:
        """Return the features [images, width] of the tower with no prompt."""

    def observe_inputs(
        self,
        layers: Iterable[Layer],
        observer: Callable[[Layer, Tensor], None],
        max_image_count: int | None = None,
    ) -> None:
        """Call `observer` with the inputs [batch, tokens, width] of each of `layers`, by batch.

        The images are evenly spaced over the task. In the last block, only the sites "key", "value"
        and "qkv" get tokens whose outputs are never read, unless an adapter `needs_all_tokens`.
        """

    def run_with_adapters(
        self,
        adapters: Mapping[Layer, Callable[[Tensor], Tensor]],
        observer: Callable[[Tensor], None],
        max_image_count: int | None = None,
    ) -> None:
        """Call `observer` with each batch's features [batch, width], with `adapters` added.

        The images are those of `observe_inputs`, and the passes keep the caller's gradient mode.
        """

    def compute_moments(
        self, layers: Iterable[Layer], max_image_count: int | None = None
    ) -> dict[Layer, Tensor]:
        """Return the mean of x xᵀ [width, width] over the tokens x that `observe_inputs` gives."""


class TrainingPass(NamedTuple):
    """One micro-batch of a training step, with the graph of its forward pass."""

    images: Tensor  # [batch, 3, size, size]
    labels: Tensor  # [batch]
    features: Tensor  # [batch, width]
    queries: Tensor  # [batch, width], or of width 0 if nothing reads them
    logits: Tensor  # [batch, classes], of all known classes
    class_mask: Tensor  # [classes], true for those in the cross-entropy
    tower: Tower
    head: Callable[[Tensor], Tensor]  # the training head, from features to logits
    evaluation_head: nn.Module  # `head`, or a statistics head that has learned the earlier tasks
