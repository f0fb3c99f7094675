"""The labels of a report's data sets and variants."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cl_prompts.reporting.comparison.options import COLUMN_TITLES
from cl_prompts.reporting.comparison.runs import TEST_SETTINGS, Comparison, Variant
from cl_prompts.utils.errors import UserError, build_unknown_name_error

log = logging.getLogger(__name__)


def assign_labels(comparisons: Sequence[Comparison], names: Mapping[str, str]) -> None:
    """Set the `label` of `comparisons` and their variants, applying the display `names`.

    A key of `names` is a whole label, or the strategy or data set with which a label starts.

    Raises:
        UserError: If `names` gives one label to two comparisons, or to two variants of one.
    """
    known_names = set(COLUMN_TITLES)

    def format_label(name: str, *details: str) -> str:
        label = ", ".join([name, *details])
        known_names.update((name, label))
        return names.get(label) or ", ".join([names.get(name, name), *details])

    keys_by_strategy = _find_distinguishing_settings(comparisons)
    for comparison, parts in zip(comparisons, _describe_comparisons(comparisons), strict=True):
        comparison.label = format_label(*parts)
        for variant in comparison.variants:
            details = _describe_variant(variant, comparison, keys_by_strategy[variant.strategy])
            variant.label = format_label(variant.strategy, *details)
        _validate_unique([each.label for each in comparison.variants], f"rows of {parts[0]}")
    _validate_unique([comparison.label for comparison in comparisons], "data sets")
    for name in sorted(names.keys() - known_names):  # not an error, as its runs may have failed
        error = build_unknown_name_error("name", name, known_names)
        log.warning("The display name %r is unused. %s", names[name], error)


def _validate_unique(labels: Sequence[str], kind: str) -> None:
    for label, count in Counter(labels).items():
        if count > 1:
            raise UserError(f"{count} {kind} have the display name {label!r}. Change names.")


def _find_distinguishing_settings(comparisons: Sequence[Comparison]) -> dict[str, set[str]]:
    """Return the settings in each strategy's labels, which are the same in all `comparisons`."""
    keys_by_strategy = defaultdict[str, set[str]](set)
    for comparison in comparisons:
        shared_keys = comparison.get_shared_overrides().keys()
        first_settings: dict[str, dict[str, Any]] = {}
        for variant in comparison.variants:
            run, keys = variant.runs[0], keys_by_strategy[variant.strategy]
            settings = run.settings
            first = first_settings.setdefault(variant.strategy, settings)
            keys |= {key for key in first | settings if first.get(key) != settings.get(key)}
            keys |= run.results["overrides"].keys() - shared_keys
    return keys_by_strategy


def _describe_variant(variant: Variant, comparison: Comparison, keys: set[str]) -> Iterator[str]:
    run = variant.runs[0]
    settings = run.settings
    for key in sorted((keys & settings.keys()) - {"init_revision"}):
        yield f"{key}={settings[key]}"
    if settings["init_revision"]:
        yield "--init"
    equal = [each for each in comparison.variants if each.runs[0].settings == settings]
    if run.weights_sha256 and len({each.runs[0].weights_sha256 for each in equal} - {None}) > 1:
        yield f"weights {run.weights_sha256[:8]}"
    if sum(each.strategy == variant.strategy for each in equal) > 1:
        yield f"in {run.directory}"


def _describe_comparisons(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """Return the name of each comparison, then whatever distinguishes it from its namesakes."""
    labels = [[each.first_run.config.get("data_name") or each.scenario] for each in comparisons]
    descriptors: list[Callable[[Comparison], str]] = [
        lambda each: each.scenario,
        lambda each: f"data {each.first_run.config['data_sha256'][:6]}",
        *(_describe_setting(key) for key in TEST_SETTINGS),
        lambda each: f"in {each.first_run.directory}",
    ]
    for describe in descriptors:
        indices_by_label = defaultdict[tuple[str, ...], list[int]](list)
        for index, label in enumerate(labels):
            indices_by_label[tuple(label)].append(index)
        for indices in indices_by_label.values():
            details = {index: describe(comparisons[index]) for index in indices}
            if len(set(details.values())) > 1:
                for index, detail in details.items():
                    labels[index].append(detail)
    return labels


def _describe_setting(key: str) -> Callable[[Comparison], str]:
    return lambda comparison: f"{key}={comparison.first_run.settings.get(key)}"
