"""What settings read from a backbone's name or directory, without importing its library."""

import json
import os
from pathlib import Path

LOCAL = "local-dir:"
CLIP_CONFIG = "open_clip_config.json"


def get_local_path(name: str) -> Path:
    """Return the path in the backbone `name`, which may start with `local-dir:`."""
    # `Path.expanduser` would raise RuntimeError for an unknown user.
    return Path(os.path.expanduser(name.removeprefix(LOCAL)))  # noqa: PTH111


def requires_squash(name: str) -> bool:
    """Return whether `name` is an open_clip model whose `resize_mode` is "squash"."""
    try:
        config = json.loads((get_local_path(name) / CLIP_CONFIG).read_bytes())
        return config["preprocess_cfg"]["resize_mode"] == "squash"
    except (OSError, KeyError, TypeError, ValueError):  # loading reports a bad file
        return name.endswith("/dfn5b")  # the only such tag among the supported architectures
