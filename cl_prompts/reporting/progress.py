"""One progress bar for a whole run, on standard error."""

from typing import Any

from avalanche.logging import BaseLogger
from torch import Tensor

from cl_prompts.backbones import Tower
from cl_prompts.utils.console import create_progress_bar, print_status

_FORMATS = (
    ("task/average_accuracy", "accuracy {:.2f}"),
    ("task/seen_class_accuracy", "accuracy {:.2f}"),
    ("epoch/loss", "loss {:.3f}"),
    ("task/orthogonality_error", "orthogonality error {:.3g}"),
)


class Progress(BaseLogger):
    """Counts forward passes, so that its estimate covers training and evaluation of `tasks`."""

    unit = "Task"

    def __init__(self, tasks: int) -> None:
        # Skip `BaseLogger.__init__`, which only raises on torchrun ranks other than 0.
        self.tasks = tasks
        self._latest: dict[str, float] = {}

    def start(self, tower: Tower, passes: int) -> None:
        """Open the bar and hook `tower`. `passes` is the total, in single-image forward passes."""
        self._passes = passes
        self._bar = create_progress_bar(
            desc="Starting: ",
            total=passes,
            bar_format="{desc}{percentage:3.0f}%|{bar}| {elapsed}, {remaining} remaining",
            smoothing=0,
        )
        # LwF deep-copies the model with its hooks. A lambda is shared; a method would copy the bar.
        self._hook = tower.register_forward_hook(lambda *arguments: self._count(*arguments))

    def close(self) -> None:
        self._hook.remove()
        self._bar.close()

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        self._latest[name] = value

    def set_task(self, task: int) -> None:
        self._task = f"{self.unit} {task + 1}/{self.tasks}"
        self._bar.set_description(self._task, refresh=False)

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        epoch = f"epoch {strategy.clock.train_exp_epochs + 1}/{strategy.train_epochs}"
        self._bar.set_description(f"{self._task}, {epoch}", refresh=False)

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._bar.set_description(f"{self._task}, evaluating", refresh=False)

    def after_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        fields = [text.format(self._latest[key]) for key, text in _FORMATS if key in self._latest]
        print_status(f"{self._task}: {', '.join(fields)}")

    def _count(self, tower: Tower, inputs: Any, features: Tensor) -> None:
        passes = len(features) * (1 + features.requires_grad * tower.backward_cost)
        tokens = inputs[0] if isinstance(inputs[0], Tensor) else inputs[0].residual
        passes = round(passes * tokens.shape[1] / tower.token_count)
        self._bar.update(min(passes, self._passes - self._bar.n))
