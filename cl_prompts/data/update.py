"""Read an image directory or table as an incremental update to an existing model."""

import logging
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from cl_prompts.data.collection import Sample, truncate_digest
from cl_prompts.data.images import validate_images
from cl_prompts.data.layout.class_names import validate_distinct_names
from cl_prompts.data.layout.directory_tree import normalize_name
from cl_prompts.data.layout.splits import Splits, find_images, find_splits
from cl_prompts.data.sources import hash_images
from cl_prompts.data.tables.discovery import read_tables
from cl_prompts.data.tables.splits import group_splits
from cl_prompts.utils.errors import UserError, build_unknown_name_error

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UpdateData:
    """The samples of one update."""

    class_names: list[str]  # indexed by label: existing classes, then new ones
    train: list[Sample]
    test: list[Sample]
    repeated_count: int  # count of skipped training images: already learned or duplicated
    largest_value: float | None  # among the high-depth files


def read_update(
    root: Path, label: str | None, known_names: Sequence[str], learned: Set[tuple[int, int]]
) -> UpdateData:
    """Read the images in `root` that are new to a model with the classes `known_names`.

    `label` is the class of all images, or None for those in `root`. `learned` holds the (digest,
    label) of each learned image. Raises `UserError` if the layout is ambiguous, or if an image or a
    class would get two names.
    """
    splits = find_labelled_files(root, label, known_names, quiet=False)
    if not splits[0]:
        raise UserError(f"{root} has no training split, and test images are never learned.")
    update = _build_update(splits, known_names, learned)
    if copy_count := sum(map(len, (splits[1] or {}).values())) - len(update.test):
        log.warning("Excluding %d copies of learned images from the test split.", copy_count)
    return update


def find_labelled_files(
    root: Path, label: str | None, known_names: Sequence[str], *, quiet: bool
) -> Splits:
    """Return the files in `root` by split and class, as `find_splits` does, or all as `label`."""
    if label is None and (rows := read_tables(root)) is not None:
        return group_splits(root, rows, known_names, quiet=quiet)
    if not root.is_dir():
        raise UserError(f"{root} is not a directory, which label={label!r} requires.")
    images = find_images([root])
    if label is not None:
        if not label.strip():
            raise UserError(f"label must not be blank, got {label!r}.")
        validate_distinct_names([normalize_name(label)], known_names)
        return {normalize_name(label): [*images]}, None
    if all(path.parent == root for path in images):
        raise UserError(
            f"{root} has no class directories, such as {root}/cat/1.jpg. "
            "If all images have the same class, pass --label. If a CSV file lists them, pass it."
        )
    return find_splits(root, known_names, quiet=quiet)


def _build_update(
    splits: Splits, known_names: Sequence[str], learned: Set[tuple[int, int]]
) -> UpdateData:
    train_files, test_files = splits[0], splits[1] or {}
    names = [*known_names, *sorted(train_files.keys() - set(known_names))]
    for name in sorted(test_files.keys() - set(names)):
        hint = build_unknown_name_error("class", name, names)
        raise UserError(f"{test_files[name][0]} has a class with no training images. {hint}")

    groups = [*train_files.values(), *test_files.values()]
    all_paths = [path for paths in groups for path in paths]
    largest_value, hashes = validate_images(all_paths), hash_images(all_paths)
    train_samples, test_samples = (
        [
            Sample(path, label, hashes[path], digest=truncate_digest(hashes[path]))
            for label, name in enumerate(names)
            for path in files.get(name, [])
        ]
        for files in (train_files, test_files)
    )
    new_samples = [s for s in train_samples if (s.digest, s.label) not in learned]
    learned_labels = dict(learned)
    if relabelled := [sample for sample in new_samples if sample.digest in learned_labels]:
        sample = relabelled[0]
        old_name = names[learned_labels[sample.digest]]
        raise UserError(
            f"{len(relabelled)} images are already learned under another class name, such as "
            f"{sample.source}: it is learned as {old_name!r} and given as {names[sample.label]!r}. "
            f"Use the name {old_name!r}, omit those images, or `rename` or `remove` that class."
        )
    first_by_digest: dict[int, Sample] = {}
    for sample in new_samples:
        first = first_by_digest.setdefault(sample.digest, sample)
        if first.label != sample.label:
            raise UserError(
                f"{first.source} and {sample.source} are the same image, in the classes "
                f"{names[first.label]!r} and {names[sample.label]!r}. Remove one of them."
            )
    train = list(first_by_digest.values())
    train_digests = learned_labels.keys() | first_by_digest.keys()
    test = [sample for sample in test_samples if sample.digest not in train_digests]
    return UpdateData(names, train, test, len(train_samples) - len(train), largest_value)
