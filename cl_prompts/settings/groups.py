"""The settings of the backbone, the images and the runtime."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from cl_prompts.settings import types
from cl_prompts.settings.backbone_defaults import requires_squash
from cl_prompts.settings.base import SettingsGroup
from cl_prompts.settings.types import BatchSize, Fraction, Positive, declare


class MethodSettings(SettingsGroup):
    """The method and its backbone."""

    method: str = declare("The method that a strategy recipe runs: a name or a Python file")
    method_sha256: str | None = declare("Recorded by a run: the hash of a user's method", None)
    init_revision: str | None = declare("Recorded by a run: the hash of its `--init` model", None)
    backbone: str = declare("A ViT of timm, open_clip or the Hugging Face Hub, or its directory")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = declare(
        "`auto` is bf16 on CPUs with AVX-512 bf16 and on CUDA from Ampere on, else fp32", "auto"
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_backbone_defaults(cls, values: Any) -> Any:
        is_squashed = isinstance(values, dict) and requires_squash(str(values.get("backbone")))
        return {"squash": True} | values if is_squashed else values


class PreprocessSettings(SettingsGroup):
    """The conversion of an image file to the model's input."""

    image_size: Annotated[int, Field(gt=0, le=2048)] | None = declare(
        "The input's side in pixels, a multiple of the patch size. Unset: the backbone's", None
    )
    test_crop: types.CropFraction = declare(
        "The evaluation's central square, as a fraction of the short side", 1.0
    )
    squash: bool = declare(
        "Resize to a square first, ignoring the aspect ratio. The default for `dfn5b` CLIPs", False
    )
    interpolation: types.Interpolation = declare("The resizing filter", "bilinear")
    normalize: types.Normalization = declare(
        "`true` applies the backbone's mean and standard deviation, and `imagenet` ImageNet's. "
        "`false` leaves pixels in [0, 1]"
    )
    pixel_max: Positive | None = declare(
        "The white value of 16-bit, 32-bit and float files. Unset: inferred from the data", None
    )


class AugmentSettings(SettingsGroup):
    """The random transforms of training images."""

    augment: Literal["resized-crop", "crop", "none"] = declare(
        "A random resized crop, a random crop of the test size, or the test crop", "resized-crop"
    )
    min_crop_area: Fraction = declare("A resized crop's smallest fraction of the image's area")
    flip: bool = declare("Mirror half of the training images")

    @field_validator("augment", mode="before")
    @classmethod
    def _restore_none(cls, value: object) -> object:
        return "none" if value is None else value  # `--set` and sweeps read that word as None


class ViewSettings(SettingsGroup):
    """Test-time prediction from many views. The defaults are TPT's on ImageNet."""

    views: Annotated[int, Field(gt=0, le=4096)] = declare("Views per test image", 64)
    view_share: Fraction = declare(
        "The fraction of the views with the lowest entropy to keep, rounded down to at least one",
        0.1,
    )
    augmix: bool = declare("Blend each view with AugMix", False)
    view_seed: types.Seed | None = declare(
        "The seed of the views. Unset: the run's, which its model stores", None
    )
    tuning_steps: Annotated[int, Field(gt=0, le=10_000)] = declare(
        "TPT's steps per image, all on the views that the first one keeps", 1
    )
    tuning_lr: Positive = declare("TPT's learning rate", 5e-3)

    @property
    def kept_view_count(self) -> int:
        return max(1, int(self.views * self.view_share))


class RuntimeSettings(SettingsGroup):
    """How a result is computed. A run may resume with other values."""

    device: str = declare("A torch device. `auto` is CUDA or MPS if available, else CPU", "auto")
    workers: Annotated[int, Field(ge=0, le=256)] | None = declare(
        "Threads that load images; on Linux, processes for views and for other libraries' data "
        "sets. Unset: sized to the machine",
        None,
    )
    micro_batch: BatchSize | None = declare(
        "Images per pass. A larger batch is split, with the same gradients. Unset: sized to a "
        "CPU's cache or a GPU's memory",
        None,
    )
    cuda_graph: bool = declare(
        "On CUDA, capture the training step and replay it without Python. Not yet run on a GPU",
        False,
    )
    compile: bool | None = declare(
        "Use `torch.compile`. Unset: on CUDA, with batches of 32 or more, in a run over 150 s", None
    )
