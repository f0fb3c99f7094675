"""The columns of a table of images, and the validation of its rows."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cl_prompts.data.layout import class_level
from cl_prompts.data.layout.directory_tree import normalize_name
from cl_prompts.data.sources import EncodedImage
from cl_prompts.utils.errors import UserError

TRAIN_SPLITS = class_level.TRAIN_NAMES
TEST_SPLITS = (*class_level.TEST_NAMES, "dev", "eval", "evaluation")  # in order of preference
SPLITS = *TRAIN_SPLITS, *TEST_SPLITS

# The other headers of each role, in lower case and without separators.
_ALIASES = {
    "path": ("filename", "filepath", "file", "image", "img", "imagepath", "imagefilename"),
    "label": ("labels", "class", "classname", "category", "finelabel"),
    "split": (),
    "domain": (),
}


class MissingColumnError(UserError):
    """A table has no image column or no label column."""


class Row(NamedTuple):
    """One image of a table. `split` and `domain` are empty if the table has no such column."""

    location: str  # the file and its line or row number
    image: EncodedImage
    label: str  # empty if the image is unlabelled
    split: str
    domain: str


def match_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of `header` that may have each role. A role's name hides its aliases."""
    keys = [re.sub(r"[\W_]", "", name.casefold()) for name in header]
    return {
        role: indices
        for role, aliases in _ALIASES.items()
        if (
            indices := [
                i for i, key in enumerate(keys) if key in ([role] if role in keys else aliases)
            ]
        )
    }


def select_columns(
    table: Path, header: Sequence[str], candidates: Mapping[str, list[int]]
) -> dict[str, int]:
    """Return the index in `header` of each role of `candidates`, which must have only one."""
    for role in ("path", "label"):
        if role not in candidates:
            names = ", ".join(map(repr, header[:10])) or "none"
            raise MissingColumnError(
                f"{table} has no column named {role!r}. Its column names are: {names}."
            )
    for role, indices in candidates.items():
        if len(indices) > 1:
            names = " and ".join(repr(header[index]) for index in indices)
            raise UserError(
                f"In {table}, the {role} column is ambiguous: {names}. Name only one {role!r}."
            )
    return {role: indices[0] for role, indices in candidates.items()}


def resolve_image_path(table: Path, location: str, text: str) -> Path:
    """Return the path in the cell `text`, at `location`, relative to the directory of `table`."""
    if not text.strip():
        raise UserError(f"{location}: the path is empty.")
    return table.parent / text.strip().replace("\\", "/")


def build_row(location: str, image: EncodedImage, cells: Mapping[str, str]) -> Row:
    """Return the row of `image` with the text `cells`, by role."""
    values = {role: normalize_name(text.strip()) for role, text in cells.items()}
    split = values.get("split", "").casefold()
    if "split" in values and split not in SPLITS:
        raise UserError(
            f"{location}: the split is {values['split']!r}, expected one of {', '.join(SPLITS)}."
        )
    return Row(location, image, values["label"], split, values.get("domain", ""))
