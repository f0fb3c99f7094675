"""A model as a `torch.export` program, which the formats pt2 and ONNX share."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_prompts.data.loading.pipeline import ImagePipeline
from cl_prompts.heads import UNKNOWN_LOGIT
from cl_prompts.model import PromptedClassifier
from cl_prompts.utils.errors import UserError

METADATA_KEY = "clprompts"
_TOLERANCE = 0.01  # of a probability, between an export and its model


class ServingModule(nn.Module):
    """Maps uint8 pixels [batch, size, size, 3] to probabilities and known scores.

    The model is not a submodule, so an export has only the tensors that a pass reads: merged
    weights but not their originals, and class vectors but no text tower.
    """

    def __init__(self, model: PromptedClassifier) -> None:
        super().__init__()
        self._model = (model,)
        self._temperature = model.calibration.temperature
        self._known_scorer = model.head.build_known_scorer()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        (model,) = self._model
        features = model.encode(pixels.permute(0, 3, 1, 2).float() / 255)[0]
        logits = model.classify(features)
        known_scores = self._known_scorer(features, logits)
        if test_only_count := len(model.class_names) - logits.shape[1]:
            logits = F.pad(logits, (0, test_only_count), value=UNKNOWN_LOGIT)
        return (logits / self._temperature).softmax(dim=1), known_scores


def build_metadata(model: PromptedClassifier, pipeline: ImagePipeline) -> dict[str, Any]:
    """Return what a user of `model`'s export needs besides the weights, as JSON values."""
    settings = pipeline.preprocessing
    return {
        "class_names": model.class_names,
        "image_size": pipeline.size,
        "resize_size": round(pipeline.size / settings.test_crop),
        "squash": settings.squash,
        "interpolation": settings.interpolation,
        "pixel_max": settings.pixel_max,
        "temperature": model.calibration.temperature,
        "known_threshold": model.calibration.known_threshold,
    }


def draw_pixels(model: PromptedClassifier, count: int) -> Tensor:
    """Return `count` images [count, size, size, 3] of uint8 noise, the same in every call."""
    size, generator = model.tower.origin.image_size, torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), generator=generator, dtype=torch.uint8)


@torch.no_grad()
def trace_model(model: PromptedClassifier) -> torch.export.ExportedProgram:
    """Return `model`'s `ServingModule` as a program for any batch size."""
    module, pixels = ServingModule(model).eval(), draw_pixels(model, 2)
    module(pixels)  # fills the caches of merged weights and class vectors, which become constants
    dynamic_shapes = [{0: torch.export.Dim.DYNAMIC}]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, (pixels,), dynamic_shapes=dynamic_shapes)
    except Exception as error:  # the tracer's errors share no base class
        raise build_conversion_error("torch.export", error) from error
    for submodule in program.graph_module.modules():
        for node in submodule.graph.nodes if isinstance(submodule, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it has this machine's paths
    return program


def write_pt2(path: Path, model: PromptedClassifier, metadata: dict[str, Any]) -> None:
    """Write `model` and `metadata` to the file `path`, for `torch.export.load`."""
    program = trace_model(model)
    for name, tensor in program.constants.items():  # a view would be saved with all of its base
        program.constants[name] = tensor.clone(memory_format=torch.contiguous_format)
    verify_probabilities(model, program.module()(draw_pixels(model, 3))[0])
    program.example_inputs = None  # they would be pickled
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={METADATA_KEY: json.dumps(metadata)})


@torch.no_grad()
def verify_probabilities(model: PromptedClassifier, probabilities: Tensor) -> None:
    """Raise `UserError` unless an export's `probabilities` of `draw_pixels` are `model`'s."""
    expected = ServingModule(model)(draw_pixels(model, len(probabilities)))[0]
    if not (error := float((probabilities - expected).abs().max())) <= _TOLERANCE:
        raise UserError(
            f"The export's probabilities differ from the model's by {error:.3g}. "
            "Nothing was written. Try another format."
        )


def build_conversion_error(converter: str, error: Exception) -> UserError:
    """Return a one-line error for the `error` that `converter` raised on a model."""
    reason = " ".join(str(error.__cause__ or error).split())[:300]
    return UserError(f"{converter} cannot convert this model's method or head: {reason}")
