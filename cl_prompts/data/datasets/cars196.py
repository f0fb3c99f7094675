"""Stanford Cars (Krause et al., 2013), on its official split of 8,144 and 8,041 images."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from cl_prompts.data.collection import Collection, Sample
from cl_prompts.data.datasets.lists import build_samples
from cl_prompts.data.datasets.official_splits import have_common_file
from cl_prompts.data.downloads import get_data_root
from cl_prompts.data.layout.splits import ClassFiles, find_splits
from cl_prompts.utils.errors import UserError, build_unknown_name_error

log = logging.getLogger(__name__)

DIRECTORY_NAMES = "cars196", "cars", "stanford_cars"
OFFICIAL_SIZES = 196, 8_144, 8_041  # classes, training images and test images
_MAX_MISSING_FRACTION = 0.01  # of a copy that still counts as the official split
_TRAIN_ANNOTATIONS = "devkit/cars_train_annos.mat"
_TEST_ANNOTATIONS = "cars_test_annos_withlabels.mat"

_Splits = tuple[ClassFiles, ClassFiles]


def read_cars196(root: Path | None, download: bool) -> Collection:
    """Read Cars in the directory or under the data root `root`. `download` is ignored.

    Both layouts label the classes in the order of their names.
    """
    root = get_data_root(root)
    for directory in (*(root / name for name in DIRECTORY_NAMES), root):
        if (directory / _TRAIN_ANNOTATIONS).is_file():
            return _build_collection(directory, _read_devkit(directory))
        if (directory / "train").is_dir() and (directory / "test").is_dir():
            train, test = find_splits(directory)
            return _build_collection(directory, (train, test or {}))
    raise UserError(
        f"Stanford Cars cannot be downloaded, and is in neither {root} nor {root / 'cars196'}. "
        f"Give --data a directory with train/CLASS/ and test/CLASS/, or with {_TRAIN_ANNOTATIONS}, "
        f"{_TEST_ANNOTATIONS}, cars_train/ and cars_test/."
    )


def _build_collection(directory: Path, splits: _Splits) -> Collection:
    names = sorted(splits[0])
    if not splits[1]:
        raise UserError(f"{directory} has no test images.")
    for name in splits[1].keys() - splits[0].keys():
        hint = build_unknown_name_error("class", name, names)
        raise UserError(f"{splits[1][name][0]} has a class with no training images. {hint}")
    train, test = (
        [
            Sample(path, label, f"{split}/{label}/{path.name}")
            for label, name in enumerate(names)
            for path in files.get(name, [])
        ]
        for split, files in zip(("train", "test"), splits, strict=True)
    )
    sizes = len(names), len(train), len(test)
    if sizes != OFFICIAL_SIZES:
        message = (
            "%s has %d classes, %d training and %d test images. Stanford Cars has %d, %d and %d."
        )
        log.warning(message, directory, *sizes, *OFFICIAL_SIZES)
    is_official = not have_common_file(train, test) and all(
        0 <= 1 - size / expected <= _MAX_MISSING_FRACTION
        for size, expected in zip(sizes, OFFICIAL_SIZES, strict=True)
    )
    byte_counts = [p.stat().st_size for files in splits for n in names for p in files.get(n, [])]
    content = hashlib.sha256(str(byte_counts).encode()).hexdigest()
    return Collection(names, train, test, content, is_user_split=not is_official)


def _read_devkit(directory: Path) -> _Splits:
    names = _read_variable(directory / "devkit/cars_meta.mat", "class_names")
    names_by_number = dict(enumerate(map(str, names), start=1))
    splits: _Splits = {}, {}
    lists = {"cars_train": _TRAIN_ANNOTATIONS, "cars_test": _TEST_ANNOTATIONS}
    for files, (subdirectory, list_name) in zip(splits, lists.items(), strict=True):
        path = directory / list_name
        try:
            records = _read_variable(path, "annotations")
            entries = sorted((str(each["fname"]), int(each["class"])) for each in records)
            class_names = [names_by_number[number] for _, number in entries]
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} must give each image a fname, and a class from 1 to {len(names)}."
            ) from error
        build_samples(path, directory / subdirectory, entries)  # raises if an image is missing
        for (file_name, _), name in zip(entries, class_names, strict=True):
            files.setdefault(name, []).append(directory / subdirectory / file_name)
    return splits


def _read_variable(path: Path, name: str) -> Any:
    from scipy.io import loadmat

    if not path.is_file():
        raise UserError(f"{path} is missing.")
    try:
        return loadmat(path, simplify_cells=True)[name]
    except Exception as error:  # scipy raises many types for a corrupt file
        raise UserError(f"{path} is not a MATLAB file with the variable {name!r}.") from error
