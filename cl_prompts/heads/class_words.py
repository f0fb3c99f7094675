"""Convert class names to the words that CLIP reads, and refuse names that are only identifiers."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from cl_prompts.backbones import get_imagenet_names
from cl_prompts.utils.errors import UserError

_WORDNET_ID = r"n\d{8}"
# "n02085620-", "1. " or "01_" before a letter. "10_dollars" and "3.5mm" have no prefix.
ID_PREFIX = re.compile(rf"^({_WORDNET_ID}[-_. ]|\d+\.|0\d+[-_ ])[-_ ]*(?=[^\W\d_])")
_NUMBERED_NAME = re.compile(r"(\D*?)[ #.-]*(\d+)")
_GENERIC_STEMS = {"class", "cls", "label", "category", "cluster", "folder", "id"}
_NUMERAL_STEMS = {"digit", "number", "numeral"}


def convert_to_words(names: Sequence[str]) -> list[str]:
    """Return `names` with ImageNet's WordNet ids resolved, and no id prefixes or underscores."""
    has_wordnet_id = any(re.fullmatch(_WORDNET_ID, name) for name in names)
    words = get_imagenet_names() if has_wordnet_id else {}
    return [words.get(name, ID_PREFIX.sub("", name)).replace("_", " ") for name in names]


def validate_descriptive_names(names: Sequence[str], known_names: Collection[str] = ()) -> None:
    """Raise `UserError` if `names` outside `known_names` are identifiers such as "1" or "class_0".

    A minority of bare numbers is accepted, as "911" is among car models.
    """
    names = [name for name in names if name not in known_names]
    identifiers = []
    numbers_by_stem: dict[str, dict[str, int]] = defaultdict(dict)
    for name, words in zip(names, convert_to_words(names), strict=True):
        if match := _NUMBERED_NAME.fullmatch(words.strip().casefold()):
            if match[1] in _GENERIC_STEMS or re.fullmatch(_WORDNET_ID, words):
                identifiers.append(name)
            elif match[1] not in _NUMERAL_STEMS:
                numbers_by_stem[match[1]][name] = int(match[2])
    # "s1", "s2" is an enumeration. "A320", "A330" is not.
    enumerated = [
        name
        for stem, numbers in numbers_by_stem.items()
        if not stem
        or (stem == "c" and max(numbers.values()) < 10)
        or (len(numbers) > 1 and min(numbers.values()) <= 1)
        for name in numbers
    ]
    if 2 * len(enumerated) > len(names):
        identifiers += enumerated
    if identifiers:
        raise UserError(
            f"CLIP classifies by the meaning of class names, and {len(identifiers)} are only "
            f"identifiers, such as {', '.join(map(repr, identifiers[:3]))}. Name each class "
            "directory, --label or --class after its content, such as 'tulip', '001.tulip' or "
            "'digit 7', or use a strategy that reads no names, such as coda-lora."
        )
