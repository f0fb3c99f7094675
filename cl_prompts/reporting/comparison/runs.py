"""Discovery of stored runs, and their grouping into comparisons."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cl_prompts.data.collection import DuplicateCounts
from cl_prompts.settings import RUNTIME_SETTINGS, Settings
from cl_prompts.storage.migrations import upgrade_settings
from cl_prompts.storage.run_directory import CONFIG, CONTENT, RESULTS, RunDirectory
from cl_prompts.utils.errors import UserError

# The settings that determine the test images and their partition into tasks.
TEST_SETTINGS = (
    *("dataset", "split", "tasks", "first_task_classes", "classes_per_task", "domains"),
    *("test_shots", "test_share", "validation_share", "official_validation"),
    *("disjoint_fraction", "blurry_fraction", "eval_interval"),
)


@dataclass(frozen=True)
class Run:
    """A stored run: its `directory` and the contents of its config and results files."""

    directory: Path
    config: Mapping[str, Any]
    results: Mapping[str, Any]  # empty if unfinished; `config` is empty too if never started
    weights_sha256: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that seeds have in common. Each seed may have a different `init` model."""
        stored = upgrade_settings(Settings, self.config["settings"]) | self.config["settings"]
        shared = {key: stored[key] for key in stored if key not in RUNTIME_SETTINGS}
        return shared | {"init_revision": "given" if stored["init_revision"] else None}

    def has_same_test(self, other: "Run") -> bool:
        """Return whether `other` has the same scenario, data and test split."""
        for run, counterpart in ((self, other), (other, self)):
            counts = DuplicateCounts(**counterpart.results.get("duplicates", {}))
            if CONTENT not in run.config and counts.excluded_count:
                return False
        hashes, other_hashes = self.config.get(CONTENT, {}), other.config.get(CONTENT, {})
        settings, other_settings = self.settings, other.settings
        return (
            all(self.config[key] == other.config[key] for key in ("scenario", "data_sha256"))
            and all(settings.get(key) == other_settings.get(key) for key in TEST_SETTINGS)
            and all(hashes[key] == other_hashes[key] for key in hashes.keys() & other_hashes.keys())
        )


@dataclass
class Variant:
    """Runs that differ only in their seed."""

    runs: list[Run]
    label: str = ""
    unfinished_seeds: set[int] = field(default_factory=set)

    @property
    def strategy(self) -> str:
        return self.runs[0].results["strategy"]

    def accepts_run(self, run: Run) -> bool:
        """Return whether `run` is a further seed with the same settings and backbone weights."""
        if (self.strategy, self.runs[0].settings) != (run.config["strategy"], run.settings):
            return False
        hashes = {each.weights_sha256 for each in (*self.runs, run)} - {None}
        seeds = {each.config["seed"] for each in self.runs}
        return len(hashes) <= 1 and run.config["seed"] not in seeds


@dataclass
class Comparison:
    """Variants on one scenario and one set of images."""

    scenario: str
    variants: list[Variant] = field(default_factory=list)
    unfinished_runs: list[Run] = field(default_factory=list)  # runs that match no variant
    label: str = ""

    @property
    def first_run(self) -> Run:
        return self.variants[0].runs[0]

    def accepts_run(self, run: Run) -> bool:
        """Return whether `run` has the same test as every run of this comparison."""
        return all(run.has_same_test(other) for each in self.variants for other in each.runs)

    def add(self, run: Run) -> None:
        """Add `run` to the variant that accepts it, or else as a new variant or unfinished run."""
        if variant := next((each for each in self.variants if each.accepts_run(run)), None):
            if run.results:
                variant.runs.append(run)
            else:
                variant.unfinished_seeds.add(run.config["seed"])
        elif run.results:
            self.variants.append(Variant([run]))
        else:
            self.unfinished_runs.append(run)

    def get_shared_overrides(self) -> dict[str, Any]:
        """Return the overrides that all variants have in common."""
        first, *others = (variant.runs[0].results["overrides"] for variant in self.variants)
        return {
            key: value
            for key, value in first.items()
            if all(key in other and other[key] == value for other in others)
        }


def find_comparisons(roots: Iterable[Path]) -> list[Comparison]:
    """Return the comparisons of the runs at any depth below `roots`."""
    return group_runs(find_runs(roots))


def group_runs(runs: list[Run]) -> list[Comparison]:
    """Group `runs` by test split, then by settings. Groups keep the order of `runs`."""
    comparisons: list[Comparison] = []
    for run in sorted((run for run in runs if run.config), key=lambda run: not run.results):
        if comparison := next((each for each in comparisons if each.accepts_run(run)), None):
            comparison.add(run)
        elif run.results:
            comparisons.append(Comparison(run.results["scenario"], [Variant([run])]))
    unstarted = [RunDirectory(run.directory) for run in runs if not run.config]
    for comparison in comparisons:
        for variant in comparison.variants:
            variant.runs.sort(key=lambda run: run.config["seed"])
            parents = {run.directory.parent for run in variant.runs}
            seeds = (each.parse_seed() for each in unstarted if each.path.parent in parents)
            variant.unfinished_seeds.update(seed for seed in seeds if seed is not None)
    return comparisons


def find_runs(roots: Iterable[Path]) -> list[Run]:
    """Return the runs, finished or not, at any depth below `roots`, without duplicates.

    Raises `UserError` if a root contains no run, or if no run is finished.
    """
    roots = list(roots)
    runs: dict[str | Path, Run] = {}
    for root in roots:
        directories = {root, *root.rglob("seed-*/"), *(p.parent for p in root.rglob(CONFIG))}
        found = [run for path in sorted(directories) if (run := _read_run(RunDirectory(path)))]
        if not found:
            raise UserError(f"{root} holds no finished run.")
        for run in found:
            run_id = run.config.get("run_id") or run.directory.resolve()
            if run_id not in runs or (run.results and not runs[run_id].results):
                runs[run_id] = run
    if not any(run.results for run in runs.values()):
        raise UserError(f"{', '.join(map(str, roots))} holds no finished run.")
    return list(runs.values())


def _read_run(directory: RunDirectory) -> Run | None:
    """Return None if `directory` is not a run's."""
    path = directory.path
    if not (path / CONFIG).exists():
        is_unstarted = directory.parse_seed() is not None and path.is_dir()
        return Run(path, {}, {}) if is_unstarted else None
    if not (path / RESULTS).exists() and b'"run_id"' not in (path / CONFIG).read_bytes():
        return None  # other programs use this file name too
    config, results = directory.read_config() or {}, directory.read_results() or {}
    missing = {"run_id", "strategy", "scenario", "seed", "settings", "data_sha256"} - config.keys()
    if results:
        expected = {"strategy", "scenario", "overrides", "cut_down", "evaluated_on", "timing"}
        missing |= expected - results.keys()
    if missing:
        raise UserError(f"The run in {path} is corrupt: it has no {min(missing)}.")
    return Run(path, config, results, directory.read_weights_sha256())
