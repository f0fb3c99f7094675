"""The updates of a head that is not trainable."""

import copy
from typing import Any

from avalanche.core import SupervisedPlugin

from cl_prompts.heads import Head
from cl_prompts.training.task_features import fit_head_copy


class ClassStatisticsPlugin(SupervisedPlugin):
    """After each task, updates the head with the features of its unaugmented training images.

    An evaluation during the task uses a temporary copy of the head that has learned those images
    under the current prompts, which costs one pass over them.
    """

    stateless = True

    def __init__(self) -> None:
        super().__init__()
        self._is_task_pending = False
        self._stored_head: Head | None = None

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._is_task_pending = True

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        head, task = strategy.model.head, strategy.task_features
        if task.fitted_head is None:
            head.update(task.get_features(), task.labels)
            head.prepare()  # now, as a fit may draw from the task's generator
        else:
            head.load_state_dict(task.fitted_head.state_dict())
            task.fitted_head = None
        self._is_task_pending = False

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        if not self._is_task_pending:
            return
        model, task = strategy.model, strategy.task_features
        features = task.encode() if model.is_adapting else task.get_features()
        self._stored_head, head = model.head, copy.deepcopy(model.head)
        if task.initial_features is not None:
            head.correct_drift(task.initial_features, features)
        model.statistics = fit_head_copy(head, features, task.labels)

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        if self._stored_head is not None:
            strategy.model.statistics, self._stored_head = self._stored_head, None


class DriftCorrectionPlugin(SupervisedPlugin):
    """Moves the head's statistics as training moved the task's features, at one more pass."""

    stateless = True

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        # The last hook before the pools grow, which can itself move the features.
        if strategy.model.task_classes and strategy.will_adapt:
            strategy.task_features.initial_features = strategy.task_features.get_features()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        task = strategy.task_features
        if task.initial_features is not None:
            strategy.model.head.correct_drift(task.initial_features, task.get_features())
