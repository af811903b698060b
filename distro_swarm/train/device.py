"""Choosing the device that trains, and what differs between devices."""

import ctypes
import platform
import re

import torch

from ..protocol.errors import UserError
from ..protocol.limits import MIB

_M_MMAP_THRESHOLD = -3


def pick_device(name: str = "auto") -> torch.device:
    name = name.strip().lower()
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("This machine has no Apple GPU (mps) that PyTorch can use.", "Use --device cpu.")
        return torch.device("mps")
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if not match:
        raise UserError(f"{name!r} is not a device.", "Use auto, cpu, cuda, cuda:N or mps.")
    index = int(match[1] or 0)
    if not gpus:
        remedy = (
            "Check the driver with nvidia-smi" if torch.version.cuda else "Install a CUDA build of PyTorch"
        )
        raise UserError("PyTorch finds no CUDA GPU on this machine.", f"{remedy}, or use --device cpu.")
    if index >= gpus:
        raise UserError(f"There is no GPU cuda:{index}.", f"Use one from cuda:0 to cuda:{gpus - 1}.")
    return torch.device("cuda", index)


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)


def has_bfloat16(device: torch.device) -> bool:
    return (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8) or (
        device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)
    )


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an exception type for it; the CPU and MPS allocators raise RuntimeError.
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and any(sign in str(error) for sign in ("out of memory", "can't allocate memory", "ALLOC_FAILED"))
    )


def return_freed_tensors() -> None:
    """glibc keeps freed blocks of up to 32 MB for itself, which costs a large model most of a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MIB)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
