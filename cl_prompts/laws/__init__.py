"""The invariants ("laws") of all strategies, as checks that any test suite can run."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cl_prompts.laws import equations, isolation, persistence
from cl_prompts.laws.fixture import InvariantFixture, Oracle
from cl_prompts.laws.reference import compute_reference_features
from cl_prompts.utils.io import StrPath

__all__ = ["LAWS", "Law", "Oracle", "check", "compute_reference_features"]

Law = Callable[[InvariantFixture], None]

LAWS: tuple[Law, ...] = (
    equations.tower_is_the_librarys,
    equations.matches_the_equations,
    isolation.batch_does_not_matter,
    isolation.frozen_stays_frozen,
    isolation.evaluation_changes_nothing,
    isolation.old_images_are_not_read,
    isolation.answers_are_not_read,
    persistence.resuming_changes_nothing,
    persistence.saved_model_predicts_the_same,
)


def check(
    strategy: StrPath,
    *laws: Law,
    oracle: Oracle | None = None,
    oracle_head: str = "linear",
    **settings: Any,
) -> None:
    """Raise an `AssertionError` that names the first of `laws`, or of all, that `strategy` breaks.

    Args:
        strategy: A recipe or a Python file, as `clprompts run` takes it.
        laws: These share the images, the backbone and one trained strategy.
        oracle: The method's reference implementation. By default its prompts go through a
            reference ViT, which checks everything but the router's computation.
        oracle_head: The head whose logits `oracle` returns in evaluation, on a ViT.
        settings: As `--set` takes them. `head` defaults to `linear`, or to `text` on CLIP.
    """
    with (
        TemporaryDirectory() as directory,
        torch.random.fork_rng(devices=[]),
        redirect_stderr(io.StringIO()),  # progress bars
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "No loggers specified")
        fixture = InvariantFixture(strategy, Path(directory), oracle, oracle_head, **settings)
        for law in laws or LAWS:
            try:
                law(fixture)
            except AssertionError as error:
                message = f"{strategy} breaks the law {law.__name__}: {law.__doc__}\n{error}"
                raise AssertionError(message) from error
