"""Avalanche strategies."""

from cl_prompts.strategies.base import PromptStrategy
from cl_prompts.strategies.factory import build_strategy, load_strategy
from cl_prompts.strategies.named import (
    L2P,
    VPT,
    Coda,
    CodaLora,
    CodaPlus,
    DualPrompt,
    Finetune,
    Frozen,
)

__all__ = [
    "L2P",
    "VPT",
    "Coda",
    "CodaLora",
    "CodaPlus",
    "DualPrompt",
    "Finetune",
    "Frozen",
    "PromptStrategy",
    "build_strategy",
    "load_strategy",
]
