"""Resolution of the names that users give a backbone to its library and its canonical name."""

import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import timm
from timm.models import get_deprecated_models

from cl_prompts.backbones.hub import CLIP_WEIGHT_FILES, CONFIG, WEIGHT_FILES, find_cached_file
from cl_prompts.settings.backbone_defaults import LOCAL, get_local_path
from cl_prompts.utils.errors import UserError, build_unknown_name_error

Library = Literal["timm", "open_clip", "transformers"]

_REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
_OPENAI_NAMES = {
    "ViT-B/32": "ViT-B-32/openai",
    "ViT-B/16": "ViT-B-16/openai",
    "ViT-L/14": "ViT-L-14/openai",
    "ViT-L/14@336px": "ViT-L-14-336/openai",
}


class BackboneSource(NamedTuple):
    """Where a backbone's weights come from.

    Attributes:
        library: The library whose format the files have.
        name: The canonical name, which models store and which resolves to itself.
        is_alias: Whether the requested name does not show which weights these are.
    """

    library: Library
    name: str
    is_alias: bool = False

    @property
    def is_local(self) -> bool:
        return self.name.startswith(LOCAL)


def resolve_backbone(name: str) -> BackboneSource:
    """Return the source of the backbone `name`, or raise `UserError`. Makes no request.

    A name of timm's or open_clip's takes precedence over a directory, and that over a Hub ID.
    """
    if name.startswith(LOCAL):
        return _resolve_directory(get_local_path(name))
    if name in _OPENAI_NAMES:
        return BackboneSource("open_clip", _OPENAI_NAMES[name], is_alias=True)
    hub_name = re.sub("^hf[-_]hub:", "", name)
    timm_name, timm_names = hub_name.removeprefix("timm/"), set(timm.list_pretrained())
    architectures = {known.split(".")[0] for known in timm_names}
    renamed = {old: new for old, new in get_deprecated_models().items() if new}
    is_current = timm_name in timm_names | architectures
    if is_current or renamed.get(timm_name) in timm_names | architectures:
        config: Any = timm.get_pretrained_cfg(timm_name if is_current else renamed[timm_name])
        tagged_name = f"{config.architecture}.{config.tag}" if config.tag else config.architecture
        return BackboneSource("timm", tagged_name, is_alias=not is_current)
    is_repository = timm_name == hub_name and re.fullmatch(_REPOSITORY_PATTERN, hub_name)
    if is_repository and not find_cached_file(hub_name, CONFIG) and _is_open_clip_name(name):
        return BackboneSource("open_clip", name)
    if name and get_local_path(name).exists():
        return _resolve_directory(get_local_path(name))
    if is_repository:
        return BackboneSource("transformers", hub_name)
    if re.search(r"[/\\]", timm_name):
        return _resolve_directory(get_local_path(name))
    candidates = timm_names if "." in timm_name else architectures | renamed.keys()
    raise build_unknown_name_error("pretrained timm backbone", timm_name, candidates)


def _is_open_clip_name(name: str) -> bool:
    """One known half of ARCHITECTURE/TAG suffices, so that a misspelling gets a suggestion."""
    import open_clip  # a slow import, which other backbones do not need

    architecture, _, tag = name.partition("/")
    known = open_clip.list_pretrained()
    if (architecture, tag) not in known and Path(name).exists():
        return False
    return any(architecture == pair[0] or tag == pair[1] for pair in known)


def _resolve_directory(directory: Path) -> BackboneSource:
    if not directory.is_dir():
        problem = "is a file. Give its directory" if directory.exists() else "does not exist"
        raise UserError(f"The backbone directory {directory} {problem}.")
    return BackboneSource(_detect_library(directory), f"{LOCAL}{directory.resolve()}")


def _detect_library(directory: Path) -> Library:
    """Some repositories have several formats. Stored models expect this order of precedence."""
    try:
        config_keys = set(json.loads((directory / CONFIG).read_bytes()))
    except (OSError, TypeError, ValueError):  # loading reports it, if the format needs that file
        config_keys = set()
    is_timm = "architecture" in config_keys
    for file, clip_file in zip(WEIGHT_FILES, CLIP_WEIGHT_FILES, strict=True):
        if is_timm and (directory / file).is_file():
            return "timm"
        if (directory / clip_file).is_file():
            return "open_clip"
    return "transformers" if "model_type" in config_keys and not is_timm else "timm"
