"""The job for image classification data sets."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from cl_prompts.data.bit_depth import infer_pixel_max
from cl_prompts.data.collection import Collection, validate_samples
from cl_prompts.data.digests import hash_samples, hash_subsets, select_reference_indices
from cl_prompts.registry import find_head
from cl_prompts.runner.job import DataUsage, Job, JobRequest
from cl_prompts.runner.online import OnlineLoop
from cl_prompts.runner.scoring import ScoredTaskLoop
from cl_prompts.scenarios import Scenario, split_into_tasks
from cl_prompts.scenarios.duplicates import find_training_copies
from cl_prompts.settings import Settings
from cl_prompts.storage import model_files
from cl_prompts.storage.restore import load_tower
from cl_prompts.utils.errors import UserError


class ClassificationJob(Job):
    """Trains and evaluates a strategy on each task of a scenario, and saves its model."""

    supports_distributed = True

    @staticmethod
    def inspect_data(data: Collection, settings: Settings, seed: int) -> DataUsage:
        scenario = split_into_tasks(data, settings, seed)
        reference = data.train + (data.test or [])
        if not data.is_user_split:
            reference = [reference[index] for index in select_reference_indices(len(reference))]
        content_sha256 = hash_subsets(
            zip([s.key for s in samples], hash_samples(samples, data.digest_cache), strict=True)
            for samples in ([*chain(*scenario.train)], [*chain(*scenario.test)], reference)
        )
        return DataUsage(content_sha256, scenario.duplicates)

    def __init__(self, request: JobRequest) -> None:
        super().__init__(request)
        settings, seed = request.settings, request.seed
        self.scenario = scenario = split_into_tasks(
            request.data, settings, seed, keep_duplicates=request.keep_duplicates
        )
        if not request.keep_duplicates:  # a run that has already started can be resumed
            _validate_task_sizes(scenario, settings)
        largest_used = validate_samples(chain(*scenario.train, *scenario.test))
        pixel_max = infer_pixel_max(request.data.largest_value or largest_used, settings.pixel_max)
        if request.keep_duplicates and pixel_max not in (None, 65535):
            raise UserError(
                f"The checkpoint was trained without pixel_max={pixel_max:g}. Choose another --out."
            )
        settings = settings.model_copy(update={"pixel_max": pixel_max})
        if settings.test_time and settings.view_seed is None:
            settings = settings.model_copy(update={"view_seed": seed})
        scored_copies = find_training_copies(request.data, scenario.train, scenario.test)
        self.duplicates = replace(scenario.duplicates, scored_test=len(scored_copies))
        tower = load_tower(request.resolved_settings, request.download)
        self.weights_sha256 = tower.origin.weights_sha256
        self.loop = (OnlineLoop if scenario.is_online else ScoredTaskLoop)(
            settings, scenario, tower, seed, request.start_time, distributed=request.distributed
        )
        model_files.validate_savable(self.loop.strategy.model, settings)
        if request.transfer is not None:
            request.transfer.load_prompts(self.loop.strategy.model)
        train_count, test_count = sum(map(len, scenario.train)), sum(map(len, scenario.test))
        self.image_counts = {"train": train_count, "test": test_count}
        tasks = f"{len(scenario.test)} tasks" if len(scenario.test) > 1 else "one task"
        tasks = "an online stream" if scenario.is_online else tasks
        self.description = (
            f"{len(scenario.class_names)} classes in {tasks}, {train_count:,} images to train on "
            f"and {test_count:,} to evaluate on.\n{tower.origin.name}"
        )

    def run_tasks(self, checkpoint_path: Path, loggers: Sequence[Any]) -> dict[str, Any]:
        self.loop.run_tasks(checkpoint_path, loggers)
        return self.loop.compute_results()

    def get_dataset_metadata(self) -> dict[str, Any]:
        scenario = self.scenario
        names = [[scenario.class_names[label] for label in task] for task in scenario.task_classes]
        return {
            "images": self.image_counts,
            "duplicates": asdict(self.duplicates),
            "task_classes": names,
        } | ({"task_domains": scenario.task_domains} if scenario.task_domains else {})

    def save_model(self, directory: Path) -> None:
        model = self.loop.strategy.model
        learned_images = {(s.digest, s.label) for s in chain(*self.scenario.train) if s.digest}
        metadata = model_files.build_metadata(model, self.request.strategy_name, self.loop.settings)
        model_files.create_model(directory, metadata, model, learned_images)


def _validate_task_sizes(scenario: Scenario, settings: Settings) -> None:
    """Raise `UserError` if a task's loss is a softmax over one class, which has no gradient."""
    head_class = find_head(settings.head, settings.head_sha256)
    has_trained_rows = head_class.is_trainable and not head_class.reads_class_names
    if not (has_trained_rows and settings.mask_old_classes) or settings.joint:
        return
    if scenario.is_online:
        if settings.batch_size == 1 and not settings.replay_size:
            raise UserError(
                f"With batch_size=1, the loss is always 0 with head={settings.head} and "
                "mask_old_classes=true. Use --head lda, or --set mask_old_classes=false."
            )
        return
    for task_number, labels in enumerate(scenario.task_classes, start=1):
        if len(labels) == 1:
            raise UserError(
                f"Task {task_number} has only the class {scenario.class_names[labels[0]]!r}, so "
                f"its loss is always 0 with head={settings.head} and mask_old_classes=true. "
                "Use --head lda, or fewer --tasks."
            )
