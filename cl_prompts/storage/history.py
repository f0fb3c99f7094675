"""The record of a model's updates, in model.json."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict


class HistoryEntry(BaseModel):
    """One update. Fields that do not apply, or that were not recorded, are None."""

    model_config = ConfigDict(strict=True, frozen=True)

    action: Literal["learn", "rename", "merge", "remove", "calibrate"]
    time: str | None = None  # ISO 8601, in UTC
    classes: list[str] = []  # as they were named then; for rename and merge, the old and new name
    images: int | None = None
    adapted: bool | None = None


def append_entry(history: Sequence[HistoryEntry], entry: HistoryEntry) -> list[HistoryEntry]:
    """Return `history` followed by `entry` with the current time."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return [*history, entry.model_copy(update={"time": time})]


def erase_class(history: Sequence[HistoryEntry], name: str) -> list[HistoryEntry]:
    """Return `history` without the class that was last called `name`, under any of its names."""
    names, entries = {name}, []
    for entry in reversed(history):
        kept = [each for each in entry.classes if each not in names]
        if entry.action in ("rename", "merge") and names.intersection(entry.classes[1:]):
            names, kept = names.union(entry.classes), []
        entries.append(entry.model_copy(update={"classes": kept}))
    return entries[::-1]
