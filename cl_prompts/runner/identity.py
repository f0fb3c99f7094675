"""The comparison of stored runs with a requested run, by settings, data and backbone weights."""

import glob
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from cl_prompts.backbones import is_local_backbone
from cl_prompts.data.collection import Data
from cl_prompts.registry import get_job_class
from cl_prompts.runner.job import DataUsage
from cl_prompts.settings import RUNTIME_SETTINGS, Settings
from cl_prompts.storage.migrations import apply_legacy_values, upgrade_settings
from cl_prompts.storage.run_directory import CHECKPOINT, CONFIG, CONTENT, RunDirectory
from cl_prompts.utils.errors import UserError

_CHANGED_DATA = "the images or their classes have changed"
_CHANGED_WEIGHTS = "the backbone's weights have changed"


@dataclass
class RunIdentity:
    """The inputs that determine the scores of a command's runs, apart from the seed.

    Attributes:
        settings: The requested settings.
        load_data: Returns the data set. It is called only once the settings are known to match.
        download: Whether the backbone's weights may be downloaded.
        precision: `settings.precision`, with "auto" resolved. None if the device is not known yet.
    """

    settings: Settings
    load_data: Callable[[], Data]
    download: bool
    precision: str | None
    _usage_by_seed: dict[int, DataUsage] = field(default_factory=dict, init=False)
    _is_unhashed_by_parent: dict[Path, bool] = field(default_factory=dict, init=False)

    @cached_property
    def data(self) -> Data:
        return self.load_data()

    @cached_property
    def data_sha256(self) -> str:
        return self.data.compute_fingerprint()

    @cached_property
    def weights_sha256(self) -> str:
        return get_job_class(self.settings.dataset).hash_backbone(self.settings, self.download)

    def get_data_usage(self, seed: int) -> DataUsage:
        """Return the content hashes and duplicate counts of the images that `seed` selects."""
        if seed not in self._usage_by_seed:
            job_class = get_job_class(self.settings.dataset)
            self._usage_by_seed[seed] = job_class.inspect_data(self.data, self.settings, seed)
        return self._usage_by_seed[seed]

    def is_resuming_unhashed_seeds(self, directory: RunDirectory) -> bool:
        """Return whether `directory` is one of several seeds that resume with their duplicates.

        They do if one had a checkpoint with no content hashes when this command started.
        """
        if directory.parse_seed() is None:
            return False
        parent = directory.path.parent
        if parent not in self._is_unhashed_by_parent:
            self._is_unhashed_by_parent[parent] = any(
                (run.path / CHECKPOINT).exists() and CONTENT not in (run.read_config() or {})
                for run in RunDirectory(parent).list_seed_directories()
            )
        return self._is_unhashed_by_parent[parent]

    def validate_directory(self, directory: RunDirectory, seed: int | None) -> None:
        """Raise `UserError` if `directory` holds a different run. A `seed` of None matches any."""
        directory.validate_single_run()
        if differences := self._find_differences(directory, seed):
            raise UserError(
                f"{directory.path} holds another run: {'; '.join(differences)}. "
                "Nothing was changed. Choose another --out."
            )

    def validate_seeds(self, parent: RunDirectory, seeds: Sequence[int]) -> None:
        """Raise `UserError` unless `seeds` and the `seed-N` runs in `parent` can be averaged."""
        parent.validate_multiple_runs()
        directories = parent.list_seed_directories()
        for directory in directories:
            self.validate_directory(directory, directory.parse_seed())
        for first, second in pairwise(directories):
            first_values, second_values = map(self._read_effective_settings, (first, second))
            for key in sorted(first_values.keys() & second_values.keys()):
                if first_values[key] != second_values[key]:
                    raise UserError(
                        f"{first.path} and {second.path} cannot be averaged: {key} is "
                        f"{first_values[key]} and {second_values[key]}. Nothing was changed. "
                        f"Move one of them out of {parent.path}."
                    )
        if any(parent.get_seed_directory(seed).read_config() is None for seed in seeds):
            self.validate_new_seed(parent)

    def validate_new_seed(self, parent: RunDirectory) -> None:
        """Raise `UserError` unless a new run could be averaged with the seeds in `parent`.

        A resumed run keeps its stored precision and defaults. A new one takes the current ones.
        """
        # The --init model may differ between seeds.
        expected = self.settings.model_dump(exclude={*RUNTIME_SETTINGS, "init_revision"})
        for directory in parent.list_seed_directories():
            config = directory.read_config() or {}
            stored = upgrade_settings(type(self.settings), config["settings"])
            precision = self.precision or stored["precision"]
            differences = (
                _describe_differences(stored, expected | {"precision": precision})
                or self._find_data_differences(config, self.is_resuming_unhashed_seeds(directory))
                or self._find_weight_differences(directory)
            )
            if differences:
                raise UserError(
                    f"A new seed cannot be averaged with {directory.path}: "
                    f"{'; '.join(differences)}. Nothing was changed. Use that run's settings "
                    "(with --set), data and weights, or choose another --out."
                )

    def find_default_directory(self, name: str, seed: int | None) -> RunDirectory:
        """Return the directory `runs/NAME-HASH` whose config matches this run, else an unused one.

        The hash only names new directories, so that a change to the settings schema does not
        orphan existing runs. A `seed` of None selects a directory of several seeds.
        """
        settings = self.settings.model_dump(exclude=RUNTIME_SETTINGS, exclude_defaults=True)
        digest = json.dumps([settings, seed, self.data_sha256], sort_keys=True)
        while True:  # rehash until the directory holds this run or is unused
            digest = hashlib.sha256(digest.encode()).hexdigest()
            default = RunDirectory(Path("runs", f"{name}-{digest[:8]}"))
            if self._contains_run(default, seed):
                return default
            if not (default.read_config() or default.list_seed_directories()):
                break
        for path in sorted(Path("runs").glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")):
            with suppress(UserError, KeyError):  # another run's corrupt config is irrelevant here
                if self._contains_run(RunDirectory(path), seed, compare_precision=True):
                    return RunDirectory(path)
        return default

    def _read_effective_settings(self, directory: RunDirectory) -> dict[str, Any]:
        stored = upgrade_settings(type(self.settings), (directory.read_config() or {})["settings"])
        if weights_sha256 := directory.read_weights_sha256():
            stored["weights_sha256"] = weights_sha256
        return {key: value for key, value in stored.items() if key not in RUNTIME_SETTINGS}

    def _contains_run(
        self, directory: RunDirectory, seed: int | None, compare_precision: bool = False
    ) -> bool:
        """With `compare_precision`, "auto" matches no run that requested another precision."""
        runs = directory.list_seed_directories() if seed is None else [directory]
        for run in runs:
            if not (run.path / CONFIG).exists() or self._find_differences(run, seed):
                return False
            config = run.read_config() or {}
            is_same_request = config.get("requested_precision") == self.settings.precision
            is_same_precision = config["settings"]["precision"] == self.precision
            if compare_precision and not (is_same_request or is_same_precision):
                return False
        return bool(runs)

    def _find_differences(self, directory: RunDirectory, seed: int | None) -> list[str]:
        if (config := directory.read_config()) is None:
            return []
        stored = upgrade_settings(type(self.settings), config["settings"])
        expected = apply_legacy_values(self.settings, config["settings"]).model_dump(
            exclude=RUNTIME_SETTINGS
        )
        if self.settings.precision == "auto":
            del expected["precision"]
        if seed is not None:
            stored["seed"], expected["seed"] = config["seed"], seed
        is_resuming = directory.read_results() is None or self.is_resuming_unhashed_seeds(directory)
        is_local = is_local_backbone(self.settings.backbone)  # no download for a finished run
        return (
            _describe_differences(stored, expected)
            or self._find_data_differences(config, is_resuming)
            or (self._find_weight_differences(directory) if is_local else [])
        )

    def _find_data_differences(self, config: Mapping[str, Any], is_resuming: bool) -> list[str]:
        if config["data_sha256"] != self.data_sha256:
            return [_CHANGED_DATA]
        if CONTENT not in config and is_resuming:
            return []
        usage = self.get_data_usage(config["seed"])
        if CONTENT not in config and usage.duplicates.excluded_count:
            count = usage.duplicates.excluded_count
            return [f"it used {count} duplicates of training data that are now excluded"]
        is_equal = config.get(CONTENT, usage.content_sha256) == usage.content_sha256
        return [] if is_equal else [_CHANGED_DATA]

    def _find_weight_differences(self, directory: RunDirectory) -> list[str]:
        stored_sha256 = directory.read_weights_sha256()
        return [_CHANGED_WEIGHTS] if stored_sha256 and stored_sha256 != self.weights_sha256 else []


def _describe_differences(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Describe each setting of `expected` that has another value in `stored`."""
    return [
        f"{key} is {stored.get(key)} there and {value} now"
        for key, value in expected.items()
        if stored.get(key) != value
    ]
