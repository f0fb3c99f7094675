"""Resolution of a backbone's files in a local directory or on the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from cl_prompts.settings.backbone_defaults import LOCAL, get_local_path
from cl_prompts.utils.errors import UserError

# timm and transformers share these file names. Each format's safetensors file takes precedence.
CONFIG = "config.json"
WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
CLIP_WEIGHT_FILES = "open_clip_model.safetensors", "open_clip_pytorch_model.bin"


def find_cached_file(repository: str, file: str) -> Path | None:
    """Return the path of `repository`'s `file` in the Hugging Face cache, if it is there."""
    cached = try_to_load_from_cache(repository, file)
    return Path(cached) if isinstance(cached, str) else None


def fetch_file(name: str, repository: str | None, download: bool, files: Sequence[str]) -> Path:
    """Return the path of the first of `files` that the backbone `name` has.

    Args:
        repository: Its Hub ID, which is unused if `name` starts with `local-dir:`.
        download: Whether a file that is not in the Hugging Face cache may be fetched.
    """
    if name.startswith(LOCAL):
        directory = get_local_path(name)
        for file in files:
            if (directory / file).is_file():
                return directory / file
        raise UserError(f"The backbone directory {directory} has no {' or '.join(files)}.")
    if not repository:
        raise UserError(
            f"The backbone {name!r} has no weights on the Hugging Face Hub. "
            "Save it with its library and pass its directory as the backbone."
        )
    reasons = []
    for file in files:
        if isinstance(cached := try_to_load_from_cache(repository, file), str):
            return Path(cached)
        # Otherwise the cache records that the repository lacks `file`, which saves a request.
        if download and (cached is None or file == files[-1]):
            try:
                return Path(hf_hub_download(repository, file))
            except Exception as error:  # the hub's errors share no base class across its versions
                reasons.append(str(error).partition("\n")[0].partition(". ")[0])
    raise UserError(
        f"Cannot get {files[0]} of {name} ({reasons[0] if reasons else 'downloads are off'}). "
        f"Check the name, or put the files of https://huggingface.co/{repository} in a directory "
        "and pass that as the backbone."
    )
