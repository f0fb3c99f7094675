"""Collect the image files of a user's directory by domain, split and class."""

import logging
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

from cl_prompts.data.layout.class_level import (
    has_class_marker,
    is_wrapper,
    select_splits,
    validate_class_level,
)
from cl_prompts.data.layout.class_names import validate_distinct_names
from cl_prompts.data.layout.directory_tree import (
    Directory,
    build_ancestor_link_error,
    scan_directory,
)
from cl_prompts.data.sources import EncodedImage
from cl_prompts.utils.errors import UserError

log = logging.getLogger(__name__)

ClassFiles = dict[str, list[EncodedImage]]
Splits = tuple[ClassFiles, ClassFiles | None]


def find_splits(root: Path, known_names: Collection[str] = (), *, quiet: bool = False) -> Splits:
    """Return the (training, test or None) files by class name in `root`, as [train/]<class>/.

    `known_names` are the model's existing classes, and `quiet` suppresses warnings about unused
    paths. Raises `UserError` if the layout is ambiguous or would drop or mislabel images.
    """
    reader = _LayoutReader()
    splits = reader.read_splits(scan_directory(root), set(known_names))
    validate_distinct_names(splits[0], known_names)
    if not quiet:
        reader.log_warnings()
    return splits


def find_domains(root: Path) -> dict[str, Splits]:
    """Return splits by domain in `root`: <domain>/[train/]<class>/ or train/<domain>/<class>/."""
    reader = _LayoutReader()
    domains = reader.read_domains(scan_directory(root))
    validate_distinct_names(name for train, _ in domains.values() for name in train)
    reader.log_warnings()
    return domains


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return each of `paths` that is a file, and the images at any depth in each directory."""
    images = []
    for path in paths:
        path_images = scan_directory(path).list_images() if path.is_dir() else [path]
        if not path_images:
            raise UserError(f"{path} holds no images.")
        images += path_images
    return images


def iterate_images(directory: Path) -> Iterator[Path]:
    """Iterate over the images at any depth in `directory`."""
    return iter(scan_directory(directory).list_images())


@dataclass
class _LayoutReader:
    """Reads one data set, and records the paths that it does not use."""

    warnings: list[str] = field(default_factory=list)
    # Each real directory, with the first class and path through which it was reached.
    owners: dict[Path, tuple[str, Path]] = field(default_factory=dict)

    def log_warnings(self) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)

    def read_splits(self, directory: Directory, known_names: Set[str]) -> Splits:
        while (splits := self._select_splits(directory, known_names)) is None:
            if not is_wrapper(directory, known_names):
                return self._read_classes(directory, known_names), None
            self._record_unused_entries(directory)
            (directory,) = directory.children
        return self._read_split_pair(*splits, known_names)

    def read_domains(self, directory: Directory) -> dict[str, Splits]:
        while (splits := self._select_splits(directory, set())) is None:
            if not _is_domain_wrapper(directory):
                domains = self._list_domains(directory)
                names = _get_confirmed_class_names(domains.values())
                return {name: self.read_splits(domain, names) for name, domain in domains.items()}
            self._record_unused_entries(directory)
            (directory,) = directory.children
        train, test = splits
        train_domains = self._list_domains(train)
        test_domains = {} if test is None else self._list_domains(test)
        for name in sorted(test_domains.keys() - train_domains.keys()):
            raise UserError(
                f"{test_domains[name].path} is a domain with no directory in {train.path}."
            )
        names = _get_confirmed_class_names(train_domains.values())
        return {
            name: self._read_split_pair(domain, test_domains.get(name), names)
            for name, domain in train_domains.items()
        }

    def _select_splits(
        self, parent: Directory, known_names: Set[str]
    ) -> tuple[Directory, Directory | None] | None:
        if (splits := select_splits(parent, known_names)) is None:
            return None
        train, test = splits
        self._record_unused_entries(parent)
        if unused := [str(child.path) for child in parent.children if child not in splits]:
            outcome = f"Testing on {test.path}" if test else "There is no labelled test split"
            self.warnings.append(
                f"Training on {train.path}. {outcome}. Not using {', '.join(unused)}."
            )
        return splits

    def _read_split_pair(
        self, train: Directory, test: Directory | None, known_names: Set[str]
    ) -> Splits:
        train_files = self._read_classes(train, known_names)
        if test is None:
            return train_files, None
        return train_files, self._read_classes(test, {*known_names, *train_files})

    def _read_classes(self, parent: Directory, known_names: Set[str]) -> ClassFiles:
        while is_wrapper(parent, known_names):
            self._record_unused_entries(parent)
            (parent,) = parent.children
        for link in parent.ancestor_links:
            raise build_ancestor_link_error(link)
        if not parent.children:
            raise UserError(
                f"{parent.path} has no class directories with images, such as cat/1.jpg"
            )
        validate_class_level(parent, known_names)
        if parent.images:
            raise UserError(
                f"{parent.path} has {len(parent.images)} images outside its class directories, "
                f"such as {parent.images[0]}. Move each into a class or out of {parent.path}."
            )
        self._record_unused_entries(parent)
        classes: ClassFiles = {}
        for child in parent.children:
            classes.setdefault(child.name, []).extend(child.list_images())
            for directory in child.walk():
                entry = child.name, directory.path
                owner, owner_path = self.owners.setdefault(directory.real_path, entry)
                if owner != child.name:
                    raise UserError(
                        f"A symlink makes {owner_path} and {directory.path} one directory, so its "
                        f"images would be both {owner!r} and {child.name!r}. Remove the symlink."
                    )
        return classes

    def _list_domains(self, parent: Directory) -> dict[str, Directory]:
        while parent.child_names == {parent.name}:  # nested by archive extraction
            self._record_unused_entries(parent)
            (parent,) = parent.children
        self._record_unused_entries(parent)
        if not any(child.children for child in parent.children):
            raise UserError(
                f"{parent.path} has no <domain>/<class>/ directories, such as sketch/cat/1.jpg"
            )
        return {child.name: child for child in parent.children}

    def _record_unused_entries(self, parent: Directory) -> None:
        """Record the entries of `parent` that cannot hold a labelled image."""
        for link in parent.ancestor_links:
            raise build_ancestor_link_error(link)
        for path in parent.imageless_children:
            self.warnings.append(f"Not using {path}, which holds no images.")
        if images := parent.images:
            self.warnings.append(
                f"Not using {len(images)} images outside any class, such as {images[0]}"
            )


def _is_domain_wrapper(directory: Directory) -> bool:
    """Return whether the only child of `directory` has two more levels, for domain and class."""
    if len(directory.children) != 1 or has_class_marker(directory.children[0]):
        return False
    return any(grandchild.children for grandchild in directory.children[0].children)


def _get_confirmed_class_names(domains: Iterable[Directory]) -> set[str]:
    """Return the names that some domain shows to be classes, as leaves or by the marker file."""
    return {
        child.name
        for domain in domains
        for child in domain.children
        if has_class_marker(domain) or not child.children
    }
