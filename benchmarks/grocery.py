"""The Grocery Store data set (Klasson et al., 2019) as class directories."""

import csv
from collections.abc import Collection
from pathlib import Path


def list_split(dataset: Path, split: str) -> list[tuple[Path, str]]:
    """Return each image of `split` in `dataset`, with the name of its fine-grained class."""
    with (dataset / f"{split}.txt").open(newline="") as file:
        paths = [dataset.resolve() / row[0] for row in csv.reader(file)]
    return [(path, path.parent.name) for path in paths]


def link_images(images: list[tuple[Path, str]], names: Collection[str], directory: Path) -> Path:
    """Link those `images` whose class is in `names` into `directory`/CLASS/; return `directory`."""
    for path, name in images:
        if name in names:
            (directory / name).mkdir(parents=True, exist_ok=True)
            (directory / name / path.name).symlink_to(path)
    return directory
