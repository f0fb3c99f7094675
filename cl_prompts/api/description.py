"""What `clprompts show` prints about a model. It needs no backbone, and runs no user code."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from cl_prompts.heads import Calibration
from cl_prompts.storage import model_files, versions
from cl_prompts.storage.metadata import METADATA_FILE, ModelMetadata
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import StrPath


def describe(model: StrPath) -> dict[str, Any]:
    """Return the classes, backbone, size and history of the model in the directory `model`."""
    directory = Path(model).expanduser()
    stored, can_undo = model_files.read_model(directory), False
    with suppress(UserError):
        can_undo = model_files.read_model(directory / versions.PREVIOUS).revision != stored.revision
    size = sum((directory / n).stat().st_size for n in (METADATA_FILE, stored.metadata.weights))
    description = describe_model(stored.metadata, stored.tensors, stored.images)
    return description | {"size_bytes": size, "can_undo": can_undo}


def describe_model(
    metadata: ModelMetadata, tensors: Mapping[str, Tensor], images: model_files.LearnedImages
) -> dict[str, Any]:
    """Return the description of a model with `metadata`, `tensors` and learned `images`."""
    if (head_counts := tensors.get("statistics.counts")) is not None:
        counts = dict(enumerate(head_counts.tolist()))
    else:
        counts = Counter(label for _, label in images)
    calibration = Calibration()
    if (known_scores := tensors.get("calibration.known_scores")) is not None:
        calibration.add_known_scores(known_scores)
    return {
        "strategy": metadata.strategy or metadata.method,
        "head": metadata.head,
        "backbone": metadata.backbone.name,
        "image_size": metadata.backbone.image_size,
        "precision": metadata.precision,
        "known_threshold": calibration.known_threshold,
        "classes": [
            {"name": name, "images": counts.get(label)}
            for label, name in enumerate(metadata.class_names)
        ],
        "history": [entry.model_dump() for entry in metadata.list_history()],
    }
