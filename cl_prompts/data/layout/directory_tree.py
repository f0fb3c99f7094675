"""Scan a directory tree for image files, and reject symlinks that lose or mislabel them."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cl_prompts.data.images import IMAGE_SUFFIXES, is_image_file
from cl_prompts.utils.errors import UserError

IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir")


@dataclass(eq=False)
class Directory:
    """A scanned directory. Every list is sorted by name."""

    path: Path
    real_path: Path
    images: list[Path] = field(default_factory=list)  # directly in it
    children: list["Directory"] = field(default_factory=list)  # with an image at any depth
    imageless_children: list[Path] = field(default_factory=list)
    ancestor_links: list[Path] = field(default_factory=list)  # not followed

    @property
    def name(self) -> str:
        return normalize_name(self.path.name)

    @property
    def child_names(self) -> set[str]:
        return {child.name for child in self.children}

    def walk(self) -> Iterator["Directory"]:
        """Yield this directory and its descendants in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def count_images(self) -> int:
        """Return the number of images at any depth."""
        return sum(len(directory.images) for directory in self.walk())

    def list_images(self) -> list[Path]:
        """Return the images at any depth. A symlink cycle must stay inside this directory."""
        real_paths = {directory.real_path for directory in self.walk()}
        for directory in self.walk():
            for link in directory.ancestor_links:
                if link.resolve() not in real_paths:
                    raise build_ancestor_link_error(link)
        return [image for directory in self.walk() for image in directory.images]


def scan_directory(path: Path, ancestors: tuple[Path, ...] = ()) -> Directory:
    """Scan `path` recursively, following symlinks and ignoring hidden entries.

    `ancestors` are the real paths already entered. A dangling symlink raises `UserError`, unless it
    has an image suffix: then it fails when it is decoded.
    """
    directory = Directory(path, path.resolve())
    ancestors = (*ancestors, directory.real_path)
    with os.scandir(path) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(IGNORED_PREFIXES)]
    for entry in sorted(visible, key=lambda entry: normalize_name(entry.name)):
        entry_path = path / entry.name
        if entry.is_symlink() and not entry_path.exists():
            if entry_path.suffix.lower() not in IMAGE_SUFFIXES:
                raise UserError(
                    f"{entry_path} is a dangling symlink to {entry_path.readlink()}. "
                    "Restore its target or remove it."
                )
            directory.images.append(entry_path)
        elif entry.is_dir():
            target = entry_path.resolve()
            if any(ancestor.is_relative_to(target) for ancestor in ancestors):
                directory.ancestor_links.append(entry_path)
            elif (child := scan_directory(entry_path, ancestors)).images or child.children:
                directory.children.append(child)
            else:
                directory.imageless_children.append(entry_path)
                directory.ancestor_links += child.ancestor_links
        elif entry.is_file() and is_image_file(entry_path):
            directory.images.append(entry_path)
    return directory


def build_ancestor_link_error(link: Path) -> UserError:
    """Return the error for a symlink to one of its own ancestors."""
    return UserError(
        f"{link} is a symlink to its ancestor {link.resolve()}, so it would include the images "
        "of other directories. Remove it."
    )


def normalize_name(name: str) -> str:
    """Return `name` in Unicode form NFC, as macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name)
