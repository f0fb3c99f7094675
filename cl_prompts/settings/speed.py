"""The settings that `fast` selects among."""

from cl_prompts.settings import types
from cl_prompts.settings.base import SettingsGroup
from cl_prompts.settings.types import Fraction, declare

# For methods with no prompt that depends on the image. A router's rounding varies with the batch
# size, and quantization would amplify that.
INT8_THROUGHOUT = {"int8_training": True, "int8_evaluation": True}


class SpeedSettings(SettingsGroup):
    """Approximations that trade the paper's maths for speed."""

    fast: bool = declare("Use the method's approximations that cost little accuracy", False)
    query_scale: Fraction = declare(
        "The query pass's fraction of the image side, also in the saved model", 1.0
    )
    int8_training: bool = declare(
        "Multiply by frozen weights in 8 bits in training. Only on an x86 CPU", False
    )
    int8_evaluation: bool = declare(
        "The same in every other pass: for statistics, in evaluation and in the saved model", False
    )
    train_scale: Fraction = declare(
        "Training's fraction of the image side. It can cost several points", 1.0
    )
    full_size_share: types.FractionOrZero = declare(
        "With `train_scale`, the final fraction of each task's steps at full size", 0.2
    )
