"""The job for Bongard-HOI."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from cl_prompts.backbones import validate_backbone
from cl_prompts.data.collection import DuplicateCounts, compute_shuffle_key
from cl_prompts.data.datasets.bongard import Problem, Problems
from cl_prompts.data.digests import hash_files, hash_subsets, select_reference_indices
from cl_prompts.data.images import validate_images
from cl_prompts.data.loading.loader import map_images
from cl_prompts.data.loading.pipeline import ImagePipeline
from cl_prompts.methods.maple import MaplePrompts, MapleSettings
from cl_prompts.reporting.timer import ThroughputTimer
from cl_prompts.runner.job import DataUsage, Job, JobRequest
from cl_prompts.settings import Settings
from cl_prompts.storage.checkpoint_file import open_checkpoint, write_checkpoint
from cl_prompts.storage.restore import load_tower
from cl_prompts.tta.bongard import BongardSolver
from cl_prompts.utils.console import create_progress_bar, print_status
from cl_prompts.utils.devices import choose_batch_size
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.rng import SETUP_TASK_INDEX, seed_task_rng

_REQUIRED_SETTINGS = {"test_time": "tpt", "branches": "language", "prompt_depth": 1}


class BongardJob(Job):
    """Solves each problem independently by test-time tuning, and saves no model."""

    @staticmethod
    def validate_settings(settings: Settings) -> None:
        is_supported = type(settings) is MapleSettings and all(
            getattr(settings, key) == value for key, value in _REQUIRED_SETTINGS.items()
        )
        if settings.init_revision or not is_supported:
            raise UserError(f"Only the strategy `tpt`, with no --init, runs on {settings.dataset}.")
        if settings.validation_share:
            raise UserError(f"To validate on {settings.dataset}, set official_validation=true.")
        validate_backbone(settings.backbone)

    @staticmethod
    def inspect_data(data: Problems, settings: Settings, seed: int) -> DataUsage:
        used_paths, all_paths = (
            sorted({*_list_images(chain(*_read_splits(data, settings, limit, seed).values()))})
            for limit in (settings.test_shots, None)
        )
        reference = [all_paths[index] for index in select_reference_indices(len(all_paths))]
        indices = {path: index for index, path in enumerate(all_paths)}
        content_sha256 = hash_subsets(
            zip(
                [indices[path] for path in paths], hash_files(paths, data.digest_cache), strict=True
            )
            for paths in (used_paths, reference)
        )
        return DataUsage(content_sha256, DuplicateCounts())

    def __init__(self, request: JobRequest) -> None:
        super().__init__(request)
        settings = request.settings
        self.splits = _read_splits(request.data, settings, settings.test_shots, request.seed)
        validate_images(_list_images(chain(*self.splits.values())))
        tower = load_tower(request.resolved_settings, request.download)
        self.weights_sha256 = tower.origin.weights_sha256
        with seed_task_rng(request.seed, SETUP_TASK_INDEX, tower.device):
            prompts = MaplePrompts(tower, **settings.get_prompt_options(1)).to(tower.device)
            self.solver = BongardSolver(prompts, settings.tuning_steps, settings.tuning_lr)
        self.problem_count = sum(map(len, self.splits.values()))
        self.description = f"{self.problem_count:,} problems.\n{tower.origin.name}"
        self._features: dict[Path, Tensor] = {}  # cached, as images recur across problems

    def run_tasks(self, checkpoint_path: Path, loggers: Sequence[Any]) -> dict[str, Any]:
        timer = ThroughputTimer(self.request.start_time, self.solver.clip.device)
        counts = {name: [0, 0] for name in self.splits}  # correct predictions, solved problems
        if checkpoint_path.exists():
            with open_checkpoint(checkpoint_path, self.weights_sha256) as state:
                counts = state["counts"]
                timer.load_state_dict(state["timer"])
            print_status("Resuming the evaluation.")
        initial = sum(solved_count for _, solved_count in counts.values())
        with create_progress_bar(total=self.problem_count, initial=initial, unit="problem") as bar:
            for name, problems in self.splits.items():
                while batch := problems[counts[name][1] :][: self.solver.batch_size]:
                    with timer.time_evaluation(2 * len(batch)):
                        counts[name][0] += self._count_correct(batch)
                    counts[name][1] += len(batch)
                    state = {"counts": counts, "timer": timer.state_dict()}
                    write_checkpoint(checkpoint_path, self.weights_sha256, state)
                    bar.update(len(batch))
        scores = {name: 100 * correct / (2 * solved) for name, (correct, solved) in counts.items()}
        return {
            "accuracy": fmean(scores.values()),
            "split_accuracy": scores,
            "timing": timer.compute_timing(),
        }

    def get_dataset_metadata(self) -> dict[str, Any]:
        copy_count = 0  # of queries that equal a support image of the same problem
        for problem in chain(*self.splits.values()):
            sides = [hash_files(side, self.request.data.digest_cache) for side in problem.sides]
            support_digests = {digest for side in sides for digest in side[:-1]}
            copy_count += sum(side[-1] in support_digests for side in sides)
        return {
            "split_sizes": {name: len(problems) for name, problems in self.splits.items()},
            "duplicates": asdict(DuplicateCounts(scored_test=copy_count)),
        }

    def _count_correct(self, problems: list[Problem]) -> int:
        paths = _list_images(problems)
        self._cache_features([path for path in dict.fromkeys(paths) if path not in self._features])
        features = torch.stack([self._features[path] for path in paths])
        features = features.unflatten(0, (len(problems), 2, -1))
        logits = self.solver.solve(features[:, :, :-1], features[:, :, -1])
        return int((logits.argmax(dim=2).cpu() == torch.arange(2)).sum())

    @torch.no_grad()
    def _cache_features(self, paths: list[Path]) -> None:
        clip, settings = self.solver.clip, self.request.settings
        batch_size = choose_batch_size(clip.device, clip.token_bytes) or 128

        def encode_batch(pixels: Tensor) -> Tensor:
            return clip.project_features(clip(clip.embed_images(pixels.to(clip.device))))

        pipeline = ImagePipeline(clip.origin.image_size, settings)
        rows = map_images(encode_batch, paths, batch_size, pipeline)
        for path, row in zip(paths, rows, strict=True):
            if isinstance(row, UserError):
                raise row
            self._features[path] = row


def _list_images(problems: Iterable[Problem]) -> list[Path]:
    return [path for problem in problems for path in chain(*problem.sides)]


def _read_splits(
    data: Problems, settings: Settings, limit: int | None, seed: int
) -> dict[str, list[Problem]]:
    """Return each split's problems in file order, at most `limit` per concept, drawn by `seed`."""
    splits = {}
    for name, split in data.read_splits("val" if settings.official_validation else "test").items():
        by_concept = defaultdict(list)
        keys = [compute_shuffle_key(f"shots {seed}", str(index)) for index in range(len(split))]
        for index in sorted(range(len(split)), key=keys.__getitem__):
            by_concept[split[index].concept].append(index)
        selected = chain(*(indices[:limit] for indices in by_concept.values()))
        splits[name] = [split[index] for index in sorted(selected)]
    return splits
