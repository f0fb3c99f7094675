"""The ONNX export, which needs the extra `onnx`."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from cl_prompts.api.export import graph
from cl_prompts.model import PromptedClassifier
from cl_prompts.utils.errors import UserError

_MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def require_onnx() -> None:
    """Raise `UserError` unless the packages of the extra `onnx` are installed."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if find_spec(package) is None:
            raise UserError(f"ONNX export needs {package}. Install the extra: clprompts[onnx].")


def write_onnx(path: Path, model: PromptedClassifier, metadata: dict[str, Any], int8: bool) -> None:
    """Write `model` and `metadata` to the one file `path`, quantized if `int8`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import
    import onnx
    import onnxruntime

    program = graph.trace_model(model)
    if (size := sum(getattr(x, "nbytes", 0) for x in program.constants.values())) > _MAX_FILE_BYTES:
        raise UserError(f"An ONNX file holds 2 GB, and this model has {size / 1e9:.1f}. Use pt2.")
    with _silence_libraries():
        proto = _convert_program(program)
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        probabilities = session.run(None, {"pixels": graph.draw_pixels(model, 3).numpy()})[0]
        graph.verify_probabilities(model, torch.from_numpy(probabilities))
        proto = _quantize_backbone(proto) if int8 else proto
    onnx.helper.set_model_props(proto, {graph.METADATA_KEY: json.dumps(metadata)})
    path.write_bytes(proto.SerializeToString())


def _convert_program(program: torch.export.ExportedProgram) -> Any:
    try:
        converted: Any = torch.onnx.export(
            program,
            input_names=["pixels"],
            output_names=["probabilities", "known_scores"],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise graph.build_conversion_error("torch.onnx", error) from error
    proto = converted.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # tracebacks, with this machine's paths
    return proto


def _quantize_backbone(proto: Any) -> Any:
    """Quantize the products with a constant matrix. The heads' layers are Gemm nodes, and stay.

    Each token has its own scales, so no image changes another's prediction, as it would with
    `quantize_dynamic`.
    """
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"bits": 8, "block_size": 128, "is_symmetric": True, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(proto, **options)
    quantizer.process()
    return quantizer.model.model


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """Hide the converters' logs, and undo the `basicConfig` that importing the quantizer calls."""
    root, handler = logging.getLogger(), logging.NullHandler()
    previous_level = root.manager.disable
    root.addHandler(handler)  # `basicConfig` does nothing if there is a handler
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
        root.removeHandler(handler)
