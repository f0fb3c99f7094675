"""The loop over an online stream, with the metrics of `results.json`."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import Any

from cl_prompts.backbones import Tower
from cl_prompts.plugins.model_check import SavedModelCheck
from cl_prompts.reporting.metrics import AnytimeAccuracy
from cl_prompts.reporting.timer import ThroughputTimer
from cl_prompts.runner.task_loop import TaskLoop
from cl_prompts.scenarios import Scenario
from cl_prompts.scenarios.si_blurry import DEFAULT_TASK_COUNT
from cl_prompts.settings import Settings
from cl_prompts.strategies.online import validate_online_support
from cl_prompts.utils.console import print_status
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.rng import seed_task_rng


class OnlineLoop(TaskLoop):
    """Trains on each mini-batch once, and evaluates after each of `scenario.train`'s segments.

    It saves when a growth interval ends, as no optimizer state lasts beyond that.
    """

    def __init__(
        self,
        settings: Settings,
        scenario: Scenario,
        tower: Tower,
        seed: int,
        start_time: float,
        **arguments: Any,
    ) -> None:
        if settings.test_time:
            raise UserError(f"split={settings.split} takes no test_time={settings.test_time}.")
        image_count, task_count = (
            sum(map(len, scenario.train)),
            settings.tasks or DEFAULT_TASK_COUNT,
        )
        interval = settings.growth_interval or math.ceil(image_count / task_count)
        self._growth_count = math.ceil(image_count / interval)
        self.accuracy = AnytimeAccuracy(settings.eval_interval)
        self.timer = ThroughputTimer(start_time, tower.device)
        plugins = [self.timer, *([SavedModelCheck()] if settings.method_sha256 else [])]
        arguments |= {"plugins": plugins, "growth_interval": interval}
        super().__init__(settings, scenario, tower, seed, [self.accuracy], **arguments)
        self.progress.unit = "Segment"
        validate_online_support(self.strategy.model)
        if self.strategy.distributed.world_size > 1:
            raise UserError(f"split={settings.split} needs one process. Run without torchrun.")

    def count_model_tasks(self) -> int:
        return self._growth_count

    def run_tasks(self, checkpoint_path: Path | None = None, loggers: Sequence[Any] = ()) -> None:
        strategy, stream = self.strategy, self.benchmark.train_stream
        checkpoint = self._resume(checkpoint_path, loggers)
        batch_size, first_index = self.settings.batch_size, strategy.clock.train_exp_counter
        stops = [*accumulate(math.ceil(len(each) / batch_size) for each in self.scenario.train)]
        test_counts = [*accumulate(map(bool, self.scenario.test))]  # the stream has no empty one
        if first_index == len(stream):
            return
        if first_index:
            print_status(f"Resuming after {self.accuracy.image_count:,} images.")
        segment = sum(stop <= first_index for stop in stops)
        self._start_progress(segment, segment, stream[first_index].dataset)
        with closing(self.progress):
            for index in range(first_index, len(stream)):
                self.progress.set_task(segment)
                with seed_task_rng(self.seed, index, strategy.device):
                    strategy.train(stream[index])
                    if index + 1 == len(stream):
                        strategy.finish_task()
                    if index + 1 == stops[segment]:
                        if test_counts[segment]:
                            strategy.eval(self.benchmark.test_stream[: test_counts[segment]])
                        segment += 1
                if checkpoint and strategy.task_progress.is_last:
                    checkpoint.save()
        strategy.model.validate_parts()

    def compute_results(self) -> dict[str, Any]:
        """Return the measurements of the whole stream."""
        return {
            "anytime_accuracy": self.accuracy.result(),
            "final_accuracy": self.accuracy.curve[-1]["accuracy"],
            "accuracy_curve": self.accuracy.curve,
            "parameters": self.strategy.model.count_parameters(),
            "timing": self.timer.compute_timing(),
        }
