"""The Avalanche strategy of every classification method."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from cl_prompts import recipes
from cl_prompts.backbones import Tower
from cl_prompts.model import PromptedClassifier, build_model
from cl_prompts.plugins import compatibility
from cl_prompts.plugins.defaults import build_default_plugins
from cl_prompts.prompts import Prompts
from cl_prompts.scenarios.dataset import attach_targets, get_dataset_source
from cl_prompts.settings import Settings, StrategySettings
from cl_prompts.strategies import saving
from cl_prompts.strategies.online import (
    DEFAULT_GROWTH_INTERVAL,
    TaskProgress,
    validate_online_support,
)
from cl_prompts.strategies.stepping import SteppingTemplate
from cl_prompts.training.optimizer import (
    SchedulerFactory,
    build_optimizer,
    validate_factories,
)
from cl_prompts.training.task_features import TaskFeatures
from cl_prompts.utils.devices import choose_batch_size, estimate_micro_batch_size
from cl_prompts.utils.distributed import DistributedContext
from cl_prompts.utils.errors import build_unknown_name_error
from cl_prompts.utils.io import StrPath

DEFAULT_SCENARIO = "cifar100-10"
_MIN_EVAL_BATCH_SIZE = 64  # on an accelerator, for methods that train on a few images at a time
_AVALANCHE_NAMES = {"epochs": "train_epochs", "batch_size": "train_mb_size"}
_ARGUMENT_SETTINGS = StrategySettings.model_fields.keys() - {"lr_batch_size", "device", "compile"}


def get_strategy_arguments(settings: Settings) -> dict[str, Any]:
    """Return `settings` as keyword arguments of `PromptStrategy`, with the rates scaled."""
    scale = settings.batch_size / (settings.lr_batch_size or settings.batch_size)
    values = settings.model_dump(include=_ARGUMENT_SETTINGS)
    values |= {key: values[key] * scale for key in ("lr", "head_lr") if values[key]}
    return {_AVALANCHE_NAMES.get(key, key): value for key, value in values.items()}


class PromptStrategy(SteppingTemplate):
    """Trains `prompts` and a head on `backbone`, with a new optimizer for each task.

    Args:
        class_names: By label, for CLIP. The benchmarks of `load_benchmark` supply their own.
        distributed: The processes that share each batch.
        excludes_holdout: Take no training step on the images that `CalibrationPlugin` scores.
        is_head_only: Train neither the prompts nor the backbone.
        scheduler: Builds each task's learning-rate scheduler, which replaces `schedule`.
        arguments: Settings of `StrategySettings`, whose defaults are those of `recipe`, and
            Avalanche's arguments, such as `evaluator`. `epochs` and `batch_size` are named
            `train_epochs` and `train_mb_size`, and `lr` is not scaled by the batch size.
            `optimizer` may also be an `OptimizerFactory`.
    """

    recipe = "frozen"
    model: PromptedClassifier
    experience: Any
    _pickled_optimizer_state: dict[str, Any] | None = None

    def __init__(
        self,
        *,
        backbone: Tower,
        prompts: Prompts,
        class_names: Sequence[str] | None = None,
        distributed: DistributedContext | None = None,
        excludes_holdout: bool = False,
        is_head_only: bool = False,
        scheduler: SchedulerFactory | None = None,
        eval_mb_size: int | None = None,
        device: str | torch.device | None = None,
        plugins: Sequence[SupervisedPlugin] | None = None,
        **arguments: Any,
    ) -> None:
        self.recipe_settings = recipe = recipes.resolve_settings(self.recipe, DEFAULT_SCENARIO, {})
        arguments = get_strategy_arguments(recipe) | arguments
        self._optimizer_factory, self._scheduler_factory = None, scheduler
        if not isinstance(factory := arguments["optimizer"], str):
            self._optimizer_factory, arguments["optimizer"] = factory, recipe.optimizer
        if scheduler is not None:
            arguments["schedule"] = "constant"
        values = {key: arguments.pop(_AVALANCHE_NAMES.get(key, key)) for key in _ARGUMENT_SETTINGS}
        self.settings = settings = recipes.validate_settings(StrategySettings, values)
        validate_factories(self._optimizer_factory, scheduler, settings)
        model = build_model(backbone, prompts, settings, class_names or ()).to(device)
        tower = model.tower
        self.class_names = class_names
        self.distributed = distributed or DistributedContext()
        self.excludes_holdout, self.is_head_only = excludes_holdout, is_head_only
        pass_size = settings.micro_batch or choose_batch_size(tower.device, tower.token_bytes)
        self.micro_batch = pass_size or estimate_micro_batch_size(
            tower.device, tower.activation_bytes
        )
        self.task_progress = TaskProgress(settings.growth_interval or DEFAULT_GROWTH_INTERVAL)
        super().__init__(
            model=model,
            optimizer=None,
            train_epochs=settings.epochs,
            train_mb_size=settings.batch_size,
            eval_mb_size=eval_mb_size
            or pass_size
            or max(settings.batch_size, _MIN_EVAL_BATCH_SIZE),
            device=tower.device,
            workers=settings.workers,
            plugins=[*build_default_plugins(model, settings), *(plugins or [])],
            **arguments,
        )
        self._preprocessing = saving.DEFAULT_PREPROCESSING
        compatibility.validate_plugins(self)

    def __getstate__(self) -> dict[str, Any]:
        """Keep only the state of the optimizer, which dill cannot pickle, and no finished task."""
        dropped = ["optimizer", "scheduler"] + ["task_features"] * self.task_progress.is_last
        state = super().__getstate__() | dict.fromkeys(dropped)
        if not self.task_progress.is_last and getattr(self, "optimizer", None):
            state["_pickled_optimizer_state"] = self.get_optimizer_state()
        return state

    def save_model(
        self, directory: StrPath, class_names: Sequence[str] | None = None, **preprocessing: Any
    ) -> None:
        """Write the model to the new `directory`, for `predict`, `learn` and `cl_prompts.load`.

        Args:
            class_names: By label. By default the benchmark's, or else the labels as text.
            preprocessing: `test_crop`, `squash`, `interpolation` and `pixel_max`. By default those
                of `load_benchmark`'s data, or else a resize and a central crop.
        """
        for key in preprocessing.keys() - saving.PREPROCESSING_SETTINGS:
            raise build_unknown_name_error("setting", key, saving.PREPROCESSING_SETTINGS)
        overrides = self.settings.model_dump() | self._preprocessing | preprocessing
        path = Path(directory).expanduser()
        saving.save_model(self.model, path, class_names, self.recipe_settings, overrides)

    def allows_adaptation(self, class_count: int, image_count: int, adapted_count: int) -> bool:
        """Return whether a task of this size may adapt, after `adapted_count` have."""
        step_count = self.train_epochs * max(1, image_count // self.train_mb_size)
        is_allowed = self.model.prompts.allows_adaptation(class_count, step_count, adapted_count)
        return is_allowed and not (self.is_head_only or self.model.has_fixed_features)

    def get_max_epoch_size(self, class_count: int) -> int | None:
        """Return the method's limit on an epoch's images for a task of `class_count`, if any."""
        batch_count = self.model.prompts.get_max_batch_count(class_count)
        return batch_count and batch_count * self.train_mb_size

    @property
    def will_adapt(self) -> bool:
        """Whether the current task adapts. Valid until the model has started that task."""
        progress, model = self.task_progress, self.model
        if not progress.is_first:
            return model.is_adapting
        size = progress.image_count if progress.is_online else len(self.adapted_dataset)
        return self.allows_adaptation(
            len(self.task_features.classes), size, model.adapted_task_count
        )

    def trains_encoder(self, is_adapting: bool) -> bool:
        """Return whether a task trains anything that earlier classes' logits depend on."""
        return is_adapting or (self.model.has_text_prompts and not self.is_head_only)

    def needs_epochs(self, is_adapting: bool) -> bool:
        """Return whether anything would use what the epochs of a task learn."""
        head = self.model.head
        trains_head = head.needs_training_head or any(True for _ in head.parameters())
        return (self.trains_encoder(is_adapting) or trains_head) and self.train_epochs > 0

    def state_dict(self) -> dict[str, Any]:
        state = {"history": self.model.get_task_history(), "class_names": self.model.class_names}
        return super().state_dict() | state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.model.set_class_names(self.model.class_names or state.get("class_names", []))
        self.model.restore(state["history"], state["model"])
        self.task_progress.remaining_count = 0  # without its optimizer, a task cannot continue
        self._pickled_optimizer_state = None

    def load_epoch_state(self, state: Mapping[str, Any]) -> None:
        self._sync_classes()
        super().load_epoch_state(state)

    def _before_training(self, **kwargs: Any) -> None:
        compatibility.validate_plugins(self)  # some are appended after construction
        if state := self._pickled_optimizer_state:
            self._pickled_optimizer_state = None
            self._start_optimizer()
            self._start_scheduler()
            self.load_optimizer_state(state)
        super()._before_training(**kwargs)

    def _before_training_exp(self, **kwargs: Any) -> None:
        self.experience = attach_targets(self.experience)
        if source := get_dataset_source(dataset := self.experience.dataset):
            settings = source.pipeline.preprocessing
            self._preprocessing = settings.model_dump(include=saving.PREPROCESSING_SETTINGS)
        if self.task_progress.starts_task(self.experience):
            self.finish_task()
        self.task_progress.advance(self.experience)
        if self.task_progress.is_online:
            validate_online_support(self.model)
        self.task_features = TaskFeatures(
            dataset, self.model, self.build_ordered_loader, self.distributed
        )
        self.max_epoch_size = self.get_max_epoch_size(len(self.task_features.classes))
        super()._before_training_exp(**kwargs)
        compatibility.align_parameter_tables(self)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        super().train_dataset_adaptation(**kwargs)
        if self.excludes_holdout:
            indices = (~self.task_features.holdout_mask).nonzero()[:, 0].tolist()
            self.adapted_dataset = self.adapted_dataset.subset(indices)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        model, task, head = self.model, self.task_features, self.model.training_head
        new_labels = set(task.classes) - model.known_classes
        features = task.get_features() if new_labels and head.needs_initial_features else None
        dataset_names = getattr(self.experience.dataset, "class_names", [])
        model.set_class_names(self.class_names or dataset_names or model.class_names)
        if self.task_progress.is_first:
            model.start_task(task.classes, self.will_adapt)
        else:
            model.add_classes(task.classes)
        if features is not None:
            for label in new_labels:
                head.initialize_class(label, features[(task.labels == label) & ~task.holdout_mask])
        if not self.task_progress.is_first:
            return
        if model.is_adapting:
            model.prompts.prepare_task(task)
            task.clear_features()
        self._start_optimizer()

    def _start_optimizer(self) -> None:
        self.make_optimizer()
        self._head_parameters = dict(self.model.training_head.named_parameters())
        is_fp16 = self.model.tower.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=is_fp16)

    def _start_scheduler(self) -> None:
        if self._scheduler_factory is not None:
            self.scheduler = self._scheduler_factory(self.optimizer, self._step_count)

    def make_optimizer(self, **kwargs: Any) -> None:
        self.optimizer = build_optimizer(self.model, self.settings, self._optimizer_factory)

    def _check_distributed_training_compatibility(self) -> bool:
        """Avalanche's check is for its own data parallelism, which is not used."""
        return True

    def _train_exp(self, *args: Any, **kwargs: Any) -> None:
        if self.needs_epochs(self.model.is_adapting):
            if self._scheduler_factory and self.task_progress.is_first:
                # Only now, as a plugin may have replaced the data loader.
                part_count = math.ceil(
                    self.task_progress.image_count / len(self.experience.dataset)
                )
                self._step_count = self.train_epochs * len(self.dataloader) * part_count
                self._start_scheduler()
            super()._train_exp(*args, **kwargs)
        if self.model.is_adapting:
            self.task_features.clear_features()
        if self.task_progress.is_last:
            self._finish_prompts()

    def finish_task(self) -> None:
        """End a task that an online stream has left open. The next mini-batch starts a new one."""
        if not self.task_progress.is_last:
            self.task_progress.remaining_count = 0
            self._finish_prompts()

    def _finish_prompts(self) -> None:
        if self.model.is_adapting:
            self.model.prompts.finish_task(self.task_features)
            if not self.model.prompts.keeps_task_features:
                self.task_features.clear_features()
