"""The upgrade of older stored files when they are read. No other module knows older formats.

Format 1 files also differ among themselves, as optional fields were added over time. Torch is
imported only where needed, because `report` reads configs without it.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cl_prompts.settings import RUNTIME_SETTINGS, Settings
from cl_prompts.storage.run_directory import CONFIG
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import FORMAT_VERSION, read_versioned_json

# Each former name of a setting, with its current one.
RENAMED_SETTINGS: dict[str, str] = {}
# The behaviour of runs that predate a setting, where that differs from its default.
_LEGACY_VALUES: dict[str, Any] = {"drift_correction": False}
_LEGACY_ALIGNMENT: dict[str, Any] = {"alignment_rank": 0, "alignment_samples": 256}
# By method: the options that format 1 named without "prompt_", and those that it did not store.
_UNPREFIXED_OPTIONS = {
    "length",
    "blocks",
    "location",
    "depth",
    "first_block",
    "dropout",
    "per_task",
}
_ADDED_OPTIONS: dict[str, dict[str, Any]] = {
    "coda": {"ortho_weight": 1e-4},
    "coda-plus": {"adapted_tasks": 10, "min_classes": 5},
    "l2p": {},
    "vpt": {},
}


def rename_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `stored` settings under their current names."""
    return {RENAMED_SETTINGS.get(key, key): value for key, value in stored.items()}


def get_legacy_head_values(head: object) -> dict[str, Any]:
    """Return the settings of `head` in files that predate them, where not the defaults."""
    return dict(_LEGACY_ALIGNMENT) if head == "aligned" else {}


def upgrade_settings(schema: type[Settings], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of all of `schema`'s settings in a run whose config has `stored`."""
    return dict(schema.model_construct(**_get_legacy_values(stored) | rename_settings(stored)))


def apply_legacy_values(settings: Settings, stored: Mapping[str, Any]) -> Settings:
    """Return `settings` for resuming the run with `stored`, which newer defaults do not change."""
    values = _get_legacy_values(stored)
    unset = values.keys() - rename_settings(stored).keys() - settings.model_fields_set
    return settings.model_copy(update={key: values[key] for key in unset})


def upgrade_metadata(fields: Mapping[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return the `fields` of a model.json to replace. `run_directory` is the model's parent."""
    changes: dict[str, Any] = {"format_version": FORMAT_VERSION}
    legacy = get_legacy_head_values(fields["head"])
    changes["settings"] = fields["settings"] and legacy | rename_settings(fields["settings"])
    if fields["format_version"] > 1:
        return changes
    if fields["settings"] is None:  # they are only in the run's config, and only `learn` needs them
        with suppress(OSError, UserError, KeyError, TypeError, AttributeError):
            config = read_versioned_json(run_directory / CONFIG)
            excluded = RUNTIME_SETTINGS | {"method", "method_sha256", "backbone"}
            settings = {k: v for k, v in config["settings"].items() if k not in excluded}
            changes |= {
                "strategy": config["strategy"],
                "settings": legacy | rename_settings(settings),
            }
    if (added := _ADDED_OPTIONS.get(fields["method"])) is not None:
        settings = changes["settings"] or {}
        changes["prompts"] = {key: settings.get(key, value) for key, value in added.items()} | {
            f"prompt_{key}" if key in _UNPREFIXED_OPTIONS else key: value
            for key, value in fields["prompts"].items()
        }
    if fields["head"] == "text":
        changes["class_words"] = _get_legacy_words(fields["class_names"])
    return changes


def upgrade_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Return a classifier's learned `tensors`, with an empty calibration if they have none."""
    from cl_prompts.heads import Calibration

    return Calibration().state_dict(prefix="calibration.") | dict(tensors)


def calibrate_model(model: Any) -> None:
    """If the loaded `model` has class means and no calibration, calibrate it on those means."""
    head = model.head
    if hasattr(head, "means") and not model.calibration.doubt.any():
        labels = head.counts.nonzero()[:, 0]
        if len(labels) > 1:
            model.calibration.fit_fallback(head(head.means[labels]), labels)


def upgrade_checkpoint(
    header: Mapping[str, Any], tensors: Mapping[str, Any], class_names: Sequence[str]
) -> dict[str, Any]:
    """Return the state of a format 1 checkpoint. Give `class_names` only for a text head."""
    record = header["record"]
    plugins = {"ThroughputTimer": {"totals": record["totals"]}}
    if "right" in record:  # of grounding, which saved only after its training
        clock = {"train_exp_counter": 1, "train_iterations": int(bool(tensors))}
        plugins["CorrectCounter"] = {"correct_counts": record["right"]}
        return {"strategy": {"clock": clock, "model": tensors}, "plugins": plugins}
    if "task_classes" not in header:  # of Bongard problems
        return {"counts": record["counts"], "timer": plugins["ThroughputTimer"]}
    plugins["AccuracyMatrix"] = {"counts": record["counts"]}
    plugins["OrthogonalityError"] = {"errors": record["orthogonality_error"]}
    plugins["ComponentUse"] = {"percentages": record.get("component_use", [])}
    if "tallies" in record:
        scores = {"sums": record["tallies"], "is_evaluating": record["evaluating"]}
        plugins |= {"TPT": scores, "Zero": scores}
    history = {
        "task_classes": header["task_classes"],
        "head_only_tasks": header.get("head_only_tasks", []),
        "class_words": _get_legacy_words(class_names),
    }
    clock = {
        "train_exp_counter": len(header["task_classes"]),
        "train_iterations": header["train_iterations"],
    }
    strategy = {"clock": clock, "history": history, "model": upgrade_tensors(tensors)}
    return {"strategy": strategy, "plugins": plugins}


def _get_legacy_values(stored: Mapping[str, Any]) -> dict[str, Any]:
    return _LEGACY_VALUES | get_legacy_head_values(stored.get("head"))


def _get_legacy_words(names: Sequence[str]) -> dict[str, str]:
    """Return the texts that format 1 trained on, where it kept a prefix that is now removed."""
    from cl_prompts.heads.class_words import ID_PREFIX

    prefixed = (name for name in names if ID_PREFIX.match(name))
    return {name: re.sub(r"^\d{3}\.(?=\D)", "", name).replace("_", " ") for name in prefixed}
