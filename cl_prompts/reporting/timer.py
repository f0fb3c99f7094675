"""The throughput of a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from cl_prompts.utils.devices import get_peak_memory_mb


class ThroughputTimer(SupervisedPlugin):
    """Times epochs and evaluations on `device`, loading included, from `start_time` on."""

    stateless = True

    def __init__(self, start_time: float, device: torch.device) -> None:
        super().__init__()
        names = ("train_images", "train_s", "eval_images", "eval_s", "wall_s", "peak_memory_mb")
        self.totals = dict.fromkeys(names, 0.0)
        self.device, self._update_time = device, start_time

    def state_dict(self) -> dict[str, Any]:
        """Return the totals, brought up to date."""
        totals, now = self.totals, perf_counter()
        totals["wall_s"] += now - self._update_time
        totals["peak_memory_mb"] = max(totals["peak_memory_mb"], get_peak_memory_mb(self.device))
        self._update_time = now
        return {"totals": totals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.totals = state["totals"]

    def compute_timing(self) -> dict[str, float]:
        """Return the `timing` of `results.json`."""
        totals = self.state_dict()["totals"]
        return {
            "train_images_per_s": totals["train_images"] / (totals["train_s"] or 1),
            "eval_images_per_s": totals["eval_images"] / totals["eval_s"],
            "eval_s": totals["eval_s"],
            "wall_s": totals["wall_s"],
            "peak_memory_mb": totals["peak_memory_mb"],
        }

    # Both phases end with a read from the device, so neither needs to synchronize.
    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._phase_start = perf_counter()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.totals["train_images"] += getattr(strategy, "step_images", len(strategy.mb_x))

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.totals["train_s"] += perf_counter() - self._phase_start

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._task_start = perf_counter()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.train_epochs and not strategy.clock.train_exp_epochs:
            # With no epoch, the training is the pass that updates the head.
            self.totals["train_images"] += len(strategy.experience.dataset)
            self.totals["train_s"] += perf_counter() - self._task_start

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._phase_start = perf_counter()

    def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._count_evaluated(len(strategy.mb_output))  # reading `mb_x` would load the images

    def after_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        # The images of other ranks.
        self._count_evaluated(len(strategy.experience.dataset) - len(strategy.adapted_dataset))

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._count_evaluated(0)

    @contextmanager
    def time_evaluation(self, image_count: int) -> Iterator[None]:
        """Time the evaluation of `image_count` images outside any strategy."""
        self._phase_start = perf_counter()
        yield
        self._count_evaluated(image_count)

    def _count_evaluated(self, image_count: int) -> None:
        """Update the totals at once, as a long evaluation is saved while it runs."""
        start_time, self._phase_start = self._phase_start, perf_counter()
        self.totals["eval_images"] += image_count
        self.totals["eval_s"] += self._phase_start - start_time
