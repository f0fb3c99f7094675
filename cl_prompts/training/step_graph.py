"""The capture of a training step as a CUDA graph, which replays it without Python."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from cl_prompts.utils.errors import UserError

Step = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]]

_WARM_UP_COUNT = 3  # steps that fill caches and select kernels, which a capture must not do


class StepGraph:
    """Replays the steps of `model` that repeat an earlier one's shapes and parameters."""

    _graph: torch.cuda.CUDAGraph | None
    _outputs: tuple[Tensor, Tensor]

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._reset(None)

    def run(self, step: Step, batch: Sequence[Tensor], key: Hashable) -> tuple[Tensor, Tensor]:
        """Return `step(batch)`, which must set the gradients of `model` from None.

        Args:
            key: Identifies all else that `step` depends on, except for the values of tensors.
        """
        parameters = [each for each in self.model.parameters() if each.requires_grad]
        layout = [field.shape for field in batch], [each.data_ptr() for each in parameters]
        if (key, layout) != self._key:
            self._reset((key, layout))
        self._step_count += 1
        if self._step_count <= _WARM_UP_COUNT:
            return self._warm_up(step, batch)
        if self._graph is None:
            self._graph = self._capture(step, batch)
            self._step = step  # keeps alive the tensors that the graph reads
            self._gradients = [each.grad for each in parameters]
        for static, field in zip(self._inputs, batch, strict=True):
            static.copy_(field)
        self._graph.replay()
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._outputs[0].clone(), self._outputs[1].clone()

    def _reset(self, key: object) -> None:
        self._key, self._step_count = key, 0
        self._graph = None
        self._stream = torch.cuda.Stream()

    def _warm_up(self, step: Step, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture(self, step: Step, batch: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        graph, self._inputs = torch.cuda.CUDAGraph(), [field.clone() for field in batch]
        try:
            # The loader's thread uses the device meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = step(self._inputs)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"cuda_graph cannot capture this method's step: {reason}") from error
        return graph
