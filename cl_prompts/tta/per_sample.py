"""Per-image prompts for test-time tuning, which leave the model unchanged."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from cl_prompts.backbones import Tower
from cl_prompts.prompts import ComponentPool, Prompts

_WEIGHT_DECAY = 0.01  # AdamW's default


def get_loss_scale(tower: Tower) -> float:
    """Return the loss scale that prevents gradient underflow if `tower` runs in fp16."""
    return 1024.0 if tower.dtype == torch.float16 else 1.0


class PerSamplePrompts:
    """A copy of each pool's output in `prompts` for each of `images` samples, tuned by AdamW.

    A copy is stored as the decayed pool output plus an offset. This is mathematically equivalent,
    and also supports pools with per-token or per-class prompts.
    """

    def __init__(self, prompts: Prompts, images: int, lr: float) -> None:
        self.pools = [module for module in prompts.modules() if isinstance(module, ComponentPool)]
        self.prompts, self.images, self.lr = prompts, images, lr
        self.offsets: dict[nn.Module, Tensor] = {}  # [images, slots, length, width]
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """Zero the offsets and discard the optimizer state."""
        self._decay = 1.0
        self._optimizer: torch.optim.AdamW | None = None
        for offset in self.offsets.values():
            offset.zero_()

    @contextmanager
    def apply_offsets(self) -> Iterator[None]:
        """Apply the offsets to the pools' outputs within the context."""
        with self.prompts.expose_pools(), ExitStack() as hooks:
            for pool in self.pools:
                hooks.enter_context(pool.register_forward_hook(self._add_offset))
            yield

    def step(self, loss: Tensor, scale: float) -> None:
        """Take one step on `loss` with loss scale `scale`. Retains the graph for the next image."""
        offsets = list(self.offsets.values())
        gradients = torch.autograd.grad(
            scale * loss, offsets, retain_graph=True, materialize_grads=True
        )
        for offset, gradient in zip(offsets, gradients, strict=True):
            offset.grad = (gradient / scale).nan_to_num(0, 0, 0)  # zero on overflow
        if self._optimizer is None:
            self._optimizer = torch.optim.AdamW(offsets, self.lr, weight_decay=_WEIGHT_DECAY)
        self._optimizer.step()
        self._decay *= 1 - self.lr * _WEIGHT_DECAY

    def _add_offset(self, pool: nn.Module, query: object, prompts: Tensor) -> Tensor:
        if pool not in self.offsets:
            shape = self.images, *prompts.shape[1:]
            self.offsets[pool] = prompts.new_zeros(shape, requires_grad=True)
        return self._decay * prompts + self.offsets[pool]
