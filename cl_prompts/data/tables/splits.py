"""Group the rows of tables by domain, split and class, as a directory's images are."""

import logging
from collections.abc import Collection
from pathlib import Path

from cl_prompts.data.layout.class_names import validate_distinct_names
from cl_prompts.data.layout.directory_tree import normalize_name
from cl_prompts.data.layout.splits import ClassFiles, Splits
from cl_prompts.data.tables.rows import TEST_SPLITS, TRAIN_SPLITS, Row
from cl_prompts.utils.errors import UserError

log = logging.getLogger(__name__)


def group_splits(
    root: Path, rows: list[Row], known_names: Collection[str] = (), *, quiet: bool = False
) -> Splits:
    """Return `rows`, which were read from `root`, as `find_splits` returns a directory."""
    train, test = _select_splits(root, rows, known_names, quiet)
    return _group_classes(train), _group_classes(test) or None


def group_domains(root: Path, rows: list[Row]) -> dict[str, Splits]:
    """Return `rows`, which were read from `root`, as `find_domains` returns a directory."""
    train, test = _select_splits(root, rows, (), quiet=False)
    if not any(row.domain for row in rows):
        raise UserError(f"{root} has no 'domain' column with values. Use --scenario folder.")
    domains: dict[str, tuple[list[Row], list[Row]]] = {}
    for split_index, split in enumerate((train, test)):
        for row in split:
            if not row.domain:
                raise UserError(f"{row.location}: the domain is empty.")
            if split is test and train and row.domain not in domains:
                raise UserError(f"{row.location}: the domain {row.domain!r} has no training rows.")
            domains.setdefault(row.domain, ([], []))[split_index].append(row)
    return {
        name: (_group_classes(train_rows), _group_classes(test_rows) or None)
        for name, (train_rows, test_rows) in sorted(domains.items())
    }


def _select_splits(
    root: Path, rows: list[Row], known_names: Collection[str], quiet: bool
) -> tuple[list[Row], list[Row]]:
    """Return the validated rows of the training split and of the first labelled test split."""
    labelled_splits = {row.split for row in rows if row.label}
    test_split = next((split for split in TEST_SPLITS if split in labelled_splits), None)
    train_splits = {"", *TRAIN_SPLITS}
    train = [row for row in rows if row.split in train_splits]
    test = [row for row in rows if row.split == test_split]
    if not (train or test):
        raise UserError(f"{root} has no labelled rows in a training or test split.")
    for row in train + test:
        if not row.label:
            raise UserError(f"{row.location}: the label is empty. Fill it in or remove the row.")
        if isinstance(row.image, Path) and not row.image.is_file():
            raise UserError(
                f"{row.location}: there is no file {row.image}. "
                "A path is absolute, or relative to the table's directory."
            )
    validate_distinct_names((row.label for row in train), known_names)
    unused = sorted({row.split for row in rows} - train_splits - {test_split})
    if unused and not quiet:
        outcome = f"Testing on {test_split!r}" if test else "There is no labelled test split"
        log.warning("%s. Not using these splits of %s: %s.", outcome, root, ", ".join(unused))
    return train, test


def _group_classes(rows: list[Row]) -> ClassFiles:
    classes: ClassFiles = {}
    for row in sorted(rows, key=_get_sort_key):
        classes.setdefault(row.label, []).append(row.image)
    return classes


def _get_sort_key(row: Row) -> tuple[str, list[str], str]:
    """Order files as a directory scan does, so that sorting a manifest changes no result."""
    parts = row.image.parts if isinstance(row.image, Path) else ("",)
    *directories, name = map(normalize_name, parts)
    return row.label, directories, name
