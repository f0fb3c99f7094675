"""A pool whose components are a basis of a layer's outputs, which the tasks divide."""

from typing import cast

import torch
from torch import Tensor, nn

from cl_prompts.prompts.initializers import zeros
from cl_prompts.prompts.low_rank import Factors
from cl_prompts.prompts.pool import ComponentPool
from cl_prompts.prompts.routers import LinearRouter
from cl_prompts.prompts.subspaces import compute_principal_axes

_THRESHOLD_STEP = 1e-5


class _MaskedRouter(LinearRouter):
    """Its keys are the current task's where `is_active`, and earlier tasks' elsewhere."""

    is_active: Tensor  # [components]
    earlier_keys: Tensor  # [components, width], zero where active

    def __init__(self, width: int, component_count: int) -> None:
        super().__init__(width)
        self.register_buffer("is_active", torch.ones(component_count, dtype=torch.bool))
        self.register_buffer("earlier_keys", torch.zeros(component_count, width))

    def get_keys(self) -> Tensor:
        return self.keys.groups[0].where(self.is_active[:, None], self.earlier_keys)


class BasisPool(ComponentPool):
    """`width` components on tokens of `input_width`. Grow it once, by `width`.

    A task's share depends on its images, so it is a mask and no shape changes. The first task
    trains all components and keys. Later ones train only the keys of the components they receive.

    Attributes:
        tail_fractions: For each component, the fraction of its task's output variance that it and
            that task's later components explain.
    """

    router: _MaskedRouter
    tail_fractions: Tensor  # [components]
    basis: Tensor | None  # the components, once they no longer train

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__(_MaskedRouter(input_width, width), length=1, width=width, start=zeros)
        self.register_buffer("tail_fractions", torch.zeros(width))
        self.register_buffer("basis", None)

    @property
    def is_empty(self) -> bool:
        return not self.router.keys.groups

    def get_components(self) -> Tensor:
        return self.components.groups[0] if self.basis is None else self.basis

    def split_factors(self) -> tuple[Factors, Factors]:
        """Return the update of the earlier tasks, and that of the current one."""
        router, components = self.router, self.get_components()
        keys = router.keys.groups[0] * router.is_active[:, None]
        return Factors(router.earlier_keys, components), Factors(keys, components)

    def freeze_components(self) -> None:
        """Make the components a buffer, which only `rotate_active` changes."""
        self.basis, self.components.groups = self.get_components().detach(), nn.ParameterList()

    @torch.no_grad()
    def reallocate(self, max_kept_count: int) -> None:
        """Zero and activate the least used components, so that at most `max_kept_count` remain.

        Each task keeps its first component regardless, unless its update was constant.
        """
        largest_excess = self.tail_fractions.sort(descending=True).values[max_kept_count].item()
        threshold = min(1.0, (largest_excess // _THRESHOLD_STEP + 1) * _THRESHOLD_STEP)
        router, is_kept = self.router, self.tail_fractions >= threshold
        router.earlier_keys.copy_(router.get_keys() * is_kept[:, None])
        router.is_active.copy_(~is_kept)
        router.keys.groups[0].zero_()
        self.tail_fractions.mul_(is_kept)

    @torch.no_grad()
    def rotate_active(self, covariance: Tensor) -> None:
        """Make the active components the principal axes of the current update's outputs.

        The update stays the same. `covariance` [input width, input width] is that of the tokens,
        and the decomposition has its dtype and device.
        """
        components, keys = self.get_components(), cast(Tensor, self.router.keys.groups[0])
        rows = self.router.is_active.nonzero()[:, 0]
        # The update's coordinates in an orthonormal basis: at first the standard one.
        coordinates = components.T @ keys if self.basis is None else keys[rows]
        coordinates = coordinates.to(covariance.device).to(covariance.dtype)
        if not (rank := min(coordinates.shape)):
            return
        # The outputs span at most `rank` axes, which keeps the eigenproblem small.
        rotation, triangle = torch.linalg.qr(coordinates, mode="complete")
        variances, axes = compute_principal_axes(triangle[:rank] @ covariance @ triangle[:rank].T)
        rotation[:, :rank], triangle[:rank] = rotation[:, :rank] @ axes, axes.T @ triangle[:rank]
        rotation = rotation.T.float().to(keys.device)
        components[rows] = rotation if self.basis is None else rotation @ components[rows]
        keys[rows] = triangle.float().to(keys.device)
        tails = variances.flip(0).cumsum(0).flip(0)
        self.tail_fractions[rows[:rank]] = (tails / tails[0]).nan_to_num().float().to(keys.device)
