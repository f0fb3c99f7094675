"""Labelled images to Avalanche streams."""

from cl_prompts.scenarios.streams import load_benchmark, make_benchmark
from cl_prompts.scenarios.tasks import Scenario, split_into_tasks

__all__ = ["Scenario", "load_benchmark", "make_benchmark", "split_into_tasks"]
