"""The settings of the classifier on the features."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from cl_prompts.settings import types
from cl_prompts.settings.base import SettingsGroup
from cl_prompts.settings.types import Positive, declare


class HeadSettings(SettingsGroup):
    """The classifier on the features."""

    head: types.HeadName = declare(f"{', '.join(f'`{n}`' for n in types.HEADS)}, or a Python file")
    head_sha256: str | None = declare("Recorded by a run: the hash of a user's head", None)
    training_head: Literal["linear", "cosine"] = declare(
        "The head that trains the prompts, if `head` is `ncm`, `lda`, `ridge` or the like", "linear"
    )
    head_init: types.HeadInit = declare("The initializer of the linear head's new rows", "torch")
    ridge_features: types.RidgeFeatureCount = declare(
        "The `ridge` head's random feature count. RanPAC uses 10,000", 3000
    )
    ridge_search: types.RidgeSearch = declare(
        "The images from which the `ridge` head selects its penalty. RanPAC uses `current-task`",
        "all-tasks",
    )
    cosine_scale: Positive | None = declare(
        "Makes linear logits this times a cosine, with new rows starting at the class mean", None
    )
    alignment_epochs: Annotated[int, Field(gt=0, le=10_000)] = declare(
        "The `aligned` head's epochs after each task", 5
    )
    alignment_rank: Annotated[int, Field(ge=0, le=4096)] = declare(
        "The `aligned` head's stored axes of each class's covariance. 0: all of it, as in SLCA", 64
    )
    alignment_samples: Annotated[int, Field(gt=0, le=4096)] = declare(
        "The `aligned` head's batch size, and its samples a class in an epoch. SLCA uses 256", 64
    )
    alignment_temperature: NonNegativeFloat = declare(
        "The `aligned` head trains on logits divided by this times their norm. 0: on raw ones", 0.1
    )
    alignment_variance: Positive = declare(
        "The `aligned` head adds this to the diagonal of each class's covariance", 1e-4
    )
    keep_alignment: bool = declare(
        "The `aligned` head starts earlier classes from its own rows, not the linear head's", False
    )

    @property
    def reads_class_names(self) -> bool:
        """Whether the head scores classes by the meaning of their names."""
        return self.head in types.HEADS and types.HEADS[self.head].reads_class_names
