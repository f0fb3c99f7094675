"""The component pool."""

from torch import Tensor, nn

from cl_prompts.prompts.initializers import Initializer, orthonormal
from cl_prompts.prompts.parameters import GrowingRows
from cl_prompts.prompts.routers import Router


class ComponentPool(nn.Module):
    """Components [`length`, `width`], which `router` mixes for each query.

    It starts empty and grows by a group at a time, so it never needs the task count. `start`
    initializes new components.
    """

    def __init__(
        self, router: Router, *, length: int, width: int, start: Initializer = orthonormal
    ) -> None:
        super().__init__()
        self.router = router
        self.width = width
        self.components = GrowingRows(length * width, start)

    @property
    def is_empty(self) -> bool:
        return not self.components.groups

    def get_components(self) -> Tensor:
        """Return the matrix [components, length × width] that `forward` mixes."""
        return self.components()

    def grow(self, count: int) -> None:
        """Freeze the existing components and router rows, and add `count` of each."""
        self.components.grow(count)
        self.router.grow(count)

    def forward(self, query: Tensor) -> Tensor:
        """Map `query` [batch, query width] to prompts [batch, slots, length, width]."""
        weights, components = self.router(query), self.get_components()
        if weights.dim() != 3 or weights.shape[2] != len(components):
            raise ValueError(
                f"{type(self.router).__name__} gave weights {list(weights.shape)}, "
                f"not [batch, slots, {len(components)} components]."
            )
        return (weights @ components).unflatten(2, (-1, self.width))
