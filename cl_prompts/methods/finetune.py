"""Fine-tuning of every weight of the backbone."""

from typing import ClassVar

from cl_prompts.prompts import Prompts
from cl_prompts.registry import Method
from cl_prompts.settings import Settings


class FinetuneSettings(Settings):
    """Fine-tuning."""

    FAST: ClassVar = {}  # int8 applies only to frozen weights


class TunedBackbone(Prompts):
    """Adds no prompt, and makes the model train a copy of the tower."""

    tunes_backbone = True


method = Method(prompts=TunedBackbone, settings=FinetuneSettings)
