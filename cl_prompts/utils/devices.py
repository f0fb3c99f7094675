"""Device selection, device-dependent defaults and memory measurement."""

import ctypes
import os
import platform
import sys

import psutil
import torch

from cl_prompts.utils.errors import UserError, build_unknown_name_error

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# CPU forward passes are fastest when the token matrix is about this size and fits in the cache.
_CPU_TOKEN_BYTES = 4 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve `name` to an available device. "auto" prefers CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise build_unknown_name_error(
            "device", str(name), ["auto", "cpu", "cuda", "cuda:0", "mps"]
        ) from None
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:  # varies by backend
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"The device {name!r} is not available: {reason}") from error
    return probe.device  # has an index, which "cuda" lacks


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device`, asynchronously if that is a CUDA device.

    On MPS an asynchronous copy can read its source after it is freed (pytorch/pytorch#189690).
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def choose_float64_device(device: torch.device) -> torch.device:
    """Return `device` if it is CUDA, else the CPU, as not every accelerator has float64."""
    return device if device.type == "cuda" else torch.device("cpu")


def convert_to_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` in float64, on the device that `choose_float64_device` gives for its own."""
    return tensor.to(choose_float64_device(tensor.device)).double()


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve the precision `name`. "auto" is bf16 only if `device` supports it natively.

    Emulated bf16 is slower than fp32.
    """
    if name in DTYPES:
        return name
    if name != "auto":
        raise build_unknown_name_error("precision", name, ["auto", *DTYPES])
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_native_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if has_native_bf16 else "fp32"


def reuse_freed_memory(device: torch.device) -> None:
    """Make glibc retain freed memory if `device` is a CPU, to avoid page faults on every pass."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # both values are the maximum accepted
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def choose_worker_count(device: torch.device) -> int:
    """Return the default number of image-loading workers. On a CPU the model needs every core."""
    return min(8, os.cpu_count() or 1) if device.type == "cuda" else 0


def choose_batch_size(device: torch.device, token_bytes: int) -> int | None:
    """Return the images per forward pass for `token_bytes` per image, or None for no limit."""
    return max(1, _CPU_TOKEN_BYTES // token_bytes) if device.type == "cpu" else None


def estimate_micro_batch_size(device: torch.device, activation_bytes: int) -> int:
    """Return how many images of `activation_bytes` each fit in half the memory of `device`."""
    return max(1, _get_total_memory(device) // 2 // activation_bytes)


def get_image_cache_capacity(device: torch.device) -> int:
    """Return the bytes of `device` memory available for caching decoded images."""
    return 0 if device.type in ("cpu", "mps") else _get_total_memory(device) // 8


def _get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else 8 * 2**30


def get_peak_memory_mb(device: torch.device) -> float:
    """Return this process's peak memory in MiB: allocated on a CUDA `device`, else resident."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    elif sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return peak / 2**20
