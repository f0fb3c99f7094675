"""Exports that run without this package."""

from pathlib import Path

from cl_prompts.api.export.graph import build_metadata, write_pt2
from cl_prompts.api.export.onnx_file import require_onnx, write_onnx
from cl_prompts.api.export.timm_directory import write_timm
from cl_prompts.api.predictor import Predictor
from cl_prompts.utils.errors import UserError, build_unknown_name_error
from cl_prompts.utils.io import write_atomically

_FORMATS = "onnx", "pt2", "timm"


def export_model(
    predictor: Predictor, path: Path, format_name: str | None, int8: bool, linear_head: bool
) -> Path:
    """Implement `Classifier.export`. `path` appears atomically, and is never overwritten."""
    format_name = _resolve_format(path, format_name)
    if int8 and format_name != "onnx":
        raise UserError(f"int8 applies only to the format onnx, not {format_name}.")
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} exists. Delete it, or export to another path.")
    if not predictor.class_names:
        raise UserError("This model has no classes. Export the result of `with_classes`.")
    if test_time := (predictor.metadata.settings or {}).get("test_time"):
        raise UserError(
            f"This model predicts with test_time={test_time!r}, which cannot be exported. To "
            "export the plain view, call with_test_time(None).export, or unset it in model.json."
        )
    if format_name == "onnx":
        require_onnx()
    model = predictor.build_fp32_copy("cpu").requires_grad_(False)
    if linear_head and model.statistics is not None:
        model.statistics = model.head.build_linear_approximation()
    metadata = build_metadata(model, predictor.transform)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as staged:
        if format_name == "onnx":
            write_onnx(staged, model, metadata, int8)
        elif format_name == "pt2":
            write_pt2(staged, model, metadata)
        else:
            write_timm(staged, model, metadata)
    return path


def _resolve_format(path: Path, format_name: str | None) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if format_name is None and suffix not in _FORMATS:
        raise UserError(f"{path} has no suffix .onnx or .pt2. Give --format onnx, pt2 or timm.")
    if (format_name := format_name or suffix) not in _FORMATS:
        raise build_unknown_name_error("export format", format_name, _FORMATS)
    if suffix in _FORMATS and suffix != format_name:
        raise UserError(f"The suffix of {path} contradicts the format {format_name}.")
    return format_name
