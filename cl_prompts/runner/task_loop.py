"""The loop over a scenario's tasks, for both `run` and `learn`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from avalanche.training.plugins import EvaluationPlugin

from cl_prompts.backbones import Tower
from cl_prompts.model import PromptedClassifier
from cl_prompts.plugins.test_time import find_test_time_plugin
from cl_prompts.reporting.console import format_duration
from cl_prompts.reporting.progress import Progress
from cl_prompts.runner.checkpoint import CheckpointPlugin
from cl_prompts.runner.estimate import configure_compilation, estimate_seconds, estimate_work
from cl_prompts.runner.plugin_state import list_history_plugins
from cl_prompts.scenarios import Scenario, make_benchmark
from cl_prompts.settings import Settings
from cl_prompts.strategies import build_strategy
from cl_prompts.utils.console import print_status
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.rng import SETUP_TASK_INDEX, seed_task_rng


class TaskLoop:
    """Trains the strategy of `settings` on each task of `scenario`, and evaluates any test tasks.

    Construction validates the settings against `tower`, and writes nothing.

    Args:
        seed: With the task's index, seeds each task.
        metrics: Avalanche metrics.
        initial_model: A model whose tasks precede the scenario's. It is copied, not changed.
        arguments: Further arguments of the strategy, such as `plugins`.
    """

    def __init__(
        self,
        settings: Settings,
        scenario: Scenario,
        tower: Tower,
        seed: int,
        metrics: Sequence[Any] = (),
        initial_model: PromptedClassifier | None = None,
        **arguments: Any,
    ) -> None:
        self.settings, self.scenario, self.seed = settings, scenario, seed
        self.task_count = len(scenario.train)
        self.benchmark = make_benchmark(scenario, settings, tower.origin.image_size)
        self.progress = Progress(self.task_count)
        arguments["evaluator"] = EvaluationPlugin(*metrics, loggers=[self.progress])
        options = None if initial_model is None else initial_model.prompts.options
        with seed_task_rng(seed, SETUP_TASK_INDEX, tower.device):  # a router may draw weights
            self.strategy = strategy = build_strategy(
                settings,
                tower,
                self.count_model_tasks(),
                options,
                class_names=scenario.class_names,
                **arguments,
            )
        model = strategy.model
        model.validate_parts()
        if initial_model is not None:
            model.restore(initial_model.get_task_history(), initial_model.get_learned_state())
        self._task_offset = len(model.task_classes)
        if self._task_offset and settings.replay_size:
            raise UserError(
                f"A saved model has no images for replay_size={settings.replay_size}. "
                "Use `run`, or update it without replay by --set replay_size=0."
            )
        self.test_time = find_test_time_plugin(strategy)
        if self.test_time:
            self.test_time.predictor.validate_compatibility(model)
        if strategy.distributed.world_size > 1 and (plugins := list_history_plugins(strategy)):
            name = type(plugins[0]).__name__
            raise UserError(f"{name} keeps state between tasks, so it runs in one process only.")

    def count_model_tasks(self) -> int:
        """Return how many tasks the model will start, among which a method divides its pool."""
        return self.task_count

    @property
    def started_task_count(self) -> int:
        """The number of the scenario's tasks that the model has started."""
        return len(self.strategy.model.task_classes) - self._task_offset

    def run_tasks(self, checkpoint_path: Path | None = None, loggers: Sequence[Any] = ()) -> None:
        """Run the tasks that the file `checkpoint_path` has not, and save to it after each."""
        if checkpoint := self._resume(checkpoint_path, loggers):
            self.strategy.plugins.append(checkpoint)
        is_evaluating = bool(self.test_time and self.test_time.is_resuming)
        if count := self.started_task_count:
            position = "the evaluation of" if is_evaluating else "after"
            print_status(f"Resuming {position} task {count} of {self.task_count}.")
        if tasks := range(count - is_evaluating, self.task_count):
            stream = self.benchmark.streams["train" if self.scenario.train[tasks[0]] else "test"]
            self._start_progress(tasks[0], count, stream[tasks[0]].dataset)
            with closing(self.progress):
                for task in tasks:
                    self._run_task(task)
                    if checkpoint:
                        checkpoint.save()
        self.strategy.model.validate_parts()

    def _resume(self, path: Path | None, loggers: Sequence[Any]) -> CheckpointPlugin | None:
        """Attach `loggers`, load any checkpoint at `path`, and return the plugin that saves it."""
        strategy, model = self.strategy, self.strategy.model
        strategy.evaluator.loggers += loggers
        if path is None:
            return None
        weights_sha256, stream = model.tower.origin.weights_sha256, self.benchmark.train_stream
        checkpoint = CheckpointPlugin(strategy, path, weights_sha256, stream)
        checkpoint.resume(model.class_names if model.head.reads_class_names else ())
        return checkpoint

    def _start_progress(self, task: int, trained_count: int, dataset: Any) -> None:
        """Estimate the work after `trained_count` tasks, by timing some of `task`'s `dataset`."""
        work = estimate_work(self.strategy, self.scenario, trained_count)
        with seed_task_rng(self.seed, task, self.strategy.device):
            seconds = estimate_seconds(self.strategy, dataset, work)
        configure_compilation(self.strategy, self.settings.compile, seconds)
        print_status(f"Estimated time on this hardware: about {format_duration(seconds)}.")
        self.progress.start(self.strategy.model.tower, work.pass_count)

    def _run_task(self, task: int) -> None:
        strategy = self.strategy
        is_new = task == self.started_task_count  # otherwise its evaluation was interrupted
        with seed_task_rng(self.seed, self._task_offset + task, strategy.device):
            self.progress.set_task(task)
            if is_new and self.scenario.train[task]:
                strategy.train(self.benchmark.train_stream[task])
                # Gradients are shared, but each rank fits a statistics head with its own rounding.
                if strategy.distributed.world_size > 1:
                    state = strategy.model.get_learned_state()
                    strategy.distributed.broadcast_tensors(state.values())
                    strategy.model.load_state_dict(state, strict=False)  # resets merged weights
            elif is_new:  # a data set of only test images, whose classes are known by name
                strategy.model.start_task(self.scenario.task_classes[task])
                for metric in strategy.evaluator.metrics:
                    metric.before_training_exp(strategy)
                strategy.clock.train_exp_counter += 1
            if test_task_count := self.scenario.count_test_tasks(task):
                strategy.eval(self.benchmark.test_stream[:test_task_count])
