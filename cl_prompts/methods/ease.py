"""EASE (Zhou et al., CVPR 2024): an adapter for each task. The head `subspaces` reads them all."""

from typing import Annotated, ClassVar

from pydantic import Field

from cl_prompts.prompts.adapters import AdapterPrompts
from cl_prompts.registry import Method
from cl_prompts.settings import Settings, types
from cl_prompts.settings.types import declare


class AdapterSettings(Settings):
    """EASE and RanPAC."""

    SIZE_LIMITS: ClassVar = {("adapter_width", "tasks"): types.MAX_POOL_TOKEN_COUNT}

    adapter_width: types.ComponentCount = declare("The width of an adapter's bottleneck")
    adapter_scale: types.Positive = declare("The factor on an adapter's output")
    adapter_dropout: Annotated[float, Field(ge=0, lt=1)] = declare("Dropout in the bottleneck")


method = Method(prompts=AdapterPrompts, settings=AdapterSettings)
