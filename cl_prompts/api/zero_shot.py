"""A zero-shot classifier, which has no model directory."""

from collections.abc import Sequence
from typing import Any

from cl_prompts import recipes
from cl_prompts.api.classifier import Classifier
from cl_prompts.api.predictor import validate_candidate_names
from cl_prompts.model import build_model
from cl_prompts.registry import find_method, resolve_class
from cl_prompts.storage import model_files
from cl_prompts.storage.restore import load_tower

_STRATEGY = "zero-shot"


def load_zero_shot(
    class_names: Sequence[str], *, download: bool = True, **settings: Any
) -> Classifier:
    """Return CLIP as a classifier of `class_names`, with no training.

    `settings` override those of the `zero-shot` recipe, such as `backbone` and `templates`.
    `download` is whether the backbone may be downloaded.
    """
    validate_candidate_names(class_names)
    resolved = recipes.resolve_settings(_STRATEGY, "folder", settings)
    tower = load_tower(resolved, download)
    prompts_class = resolve_class(find_method(resolved.method).prompts)
    prompts = prompts_class(tower, **resolved.get_prompt_options(1))
    model = build_model(tower, prompts, resolved, class_names)
    model.start_task(range(len(class_names)))
    metadata = model_files.build_metadata(model, _STRATEGY, resolved)
    return Classifier(model.eval(), metadata, resolved.method, resolved.head)
