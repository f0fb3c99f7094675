"""Find the tables that a path names or contains, and read their rows."""

import logging
import re
from collections import Counter
from pathlib import Path

from cl_prompts.data.layout.class_level import CLASS_MARKER
from cl_prompts.data.layout.directory_tree import IGNORED_PREFIXES, scan_directory
from cl_prompts.data.tables.manifest import read_manifest
from cl_prompts.data.tables.rows import SPLITS, MissingColumnError, Row
from cl_prompts.utils.errors import UserError

log = logging.getLogger(__name__)

_MANIFEST_SUFFIXES = ".csv", ".tsv", ".txt"
_PATTERNS = [
    f"{'*/' * depth}{name}" for depth in range(3) for name in ("metadata.csv", "*.parquet")
]
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})")


def read_tables(root: Path) -> list[Row] | None:
    """Return the rows of the table `root` or of those in it, or None if none has labels."""
    if root.is_file():
        return _read_table(root)
    if not root.is_dir():
        raise UserError(f"{root} is not a directory or a table file.")
    if _list_visible(root, [CLASS_MARKER, f"*/{CLASS_MARKER}"]):
        return None
    tables, errors = {}, []
    for path in _list_visible(root, _PATTERNS):
        try:
            tables[path] = _read_table(path)
        except MissingColumnError as error:
            errors.append(error)
    if errors and not (tables or scan_directory(root).children):
        raise errors[0]  # there are no class directories to use instead
    for each in errors:
        log.warning("Not using a table: %s", each)
    if not tables:
        return None
    splits = {path: _parse_split(path.relative_to(root)) for path in tables}
    _validate_shards(splits)
    if any(splits.values()):  # a table that names no split is then a split of its own
        splits = {path: split or str(path.relative_to(root)) for path, split in splits.items()}
    rows = [
        row._replace(split=row.split or splits[path]) for path in tables for row in tables[path]
    ]
    listed = {row.image for row in rows}
    if unlisted := [path for path in scan_directory(root).list_images() if path not in listed]:
        log.warning(
            "Not using %d images that no table lists, such as %s", len(unlisted), unlisted[0]
        )
    return rows


def _list_visible(root: Path, patterns: list[str]) -> list[Path]:
    """Return the files in `root` that match `patterns`, ignoring hidden ones but the marker."""
    return sorted(
        path
        for pattern in patterns
        for path in root.glob(pattern)
        if not path.is_dir()
        and not any(
            part.startswith(IGNORED_PREFIXES) and part != CLASS_MARKER
            for part in path.relative_to(root).parts
        )
    )


def _read_table(path: Path) -> list[Row]:
    if path.suffix.lower() in _MANIFEST_SUFFIXES:
        return _infer_splits(path, read_manifest(path))
    if path.suffix.lower() == ".parquet":
        from cl_prompts.data.tables.parquet import read_parquet  # pyarrow is slow to import

        return _infer_splits(path, read_parquet(path))
    raise UserError(
        f"{path} is a file, but not a table: expected a directory, or a file that ends in "
        f'{", ".join(_MANIFEST_SUFFIXES)} or .parquet. Save a spreadsheet as "CSV UTF-8".'
    )


def _infer_splits(table: Path, rows: list[Row]) -> list[Row]:
    """Take the splits from paths such as train/1.jpg and test/2.jpg, if every row has one."""
    inferred = []
    for row in rows:
        if row.split or not (
            isinstance(row.image, Path) and row.image.is_relative_to(table.parent)
        ):
            return rows
        split = "".join(row.image.relative_to(table.parent).parts[:1]).casefold()
        if split not in SPLITS or split == row.label.casefold():
            return rows
        inferred.append(row._replace(split=split))
    return inferred if len({row.split for row in inferred}) > 1 else rows


def _parse_split(relative_path: Path) -> str:
    """Return the first word of `relative_path` that names a split, or an empty string."""
    words = re.split(r"[-._ 0-9/]", relative_path.as_posix().casefold())
    return next((word for word in words if word in SPLITS), "")


def _validate_shards(splits: dict[Path, str]) -> None:
    """Reject the Parquet files of several configurations, and warn about missing shards."""
    directories: dict[str, Path] = {}
    shard_counts = Counter[tuple[Path, int]]()
    for path, split in splits.items():
        if path.stem == "metadata":
            continue
        if (other := directories.setdefault(split, path.parent)) != path.parent:
            raise UserError(
                f"{other} and {path.parent} both have Parquet files of one split, so they may be "
                "different configurations of the data set. Pass one of them."
            )
        if match := _SHARD_NAME.match(path.name):
            shard_counts[path.parent / match[1], int(match[2])] += 1
    for (prefix, expected_count), count in shard_counts.items():
        if count != expected_count:
            log.warning("Found %d of the %d shards %s-*.parquet.", count, expected_count, prefix)
