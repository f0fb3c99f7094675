"""The parts that methods are built from: pools, routers and placements, in plain torch."""

from cl_prompts.prompts.base import Prompts
from cl_prompts.prompts.clip import ClipPrompts, Texts
from cl_prompts.prompts.initializers import (
    copied,
    kaiming_uniform,
    normal,
    orthonormal,
    uniform,
    zeros,
)
from cl_prompts.prompts.low_rank import Factors, LowRankPrompts
from cl_prompts.prompts.parameters import GrowingRows
from cl_prompts.prompts.pool import ComponentPool
from cl_prompts.prompts.routers import (
    AttendedCosineRouter,
    ConstantRouter,
    LinearRouter,
    Router,
    TaskKeyRouter,
    TopKeysRouter,
)
from cl_prompts.prompts.task import TaskData, TrainingPass

__all__ = [
    "AttendedCosineRouter",
    "ClipPrompts",
    "ComponentPool",
    "ConstantRouter",
    "Factors",
    "GrowingRows",
    "LinearRouter",
    "LowRankPrompts",
    "Prompts",
    "Router",
    "TaskData",
    "TaskKeyRouter",
    "Texts",
    "TopKeysRouter",
    "TrainingPass",
    "copied",
    "kaiming_uniform",
    "normal",
    "orthonormal",
    "uniform",
    "zeros",
]
