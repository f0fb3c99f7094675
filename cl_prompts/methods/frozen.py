"""No prompt: a head on the frozen backbone. With the linear head, a linear probe."""

from typing import ClassVar

from cl_prompts.prompts import Prompts
from cl_prompts.registry import Method
from cl_prompts.settings import Settings
from cl_prompts.settings.speed import INT8_THROUGHOUT


class FrozenSettings(Settings):
    """A frozen backbone."""

    FAST: ClassVar = INT8_THROUGHOUT


method = Method(prompts=Prompts, settings=FrozenSettings)
