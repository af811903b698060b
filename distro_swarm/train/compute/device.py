"""Choosing the device that trains, and what differs between devices."""

import ctypes
import platform
import re

import torch

from ...optim.transfers import is_out_of_memory
from ...protocol.errors import UserError
from ...protocol.limits import MIB
from .cards import first_card, install_torch, nvidia_kind, remedy_for_unseen

_M_MMAP_THRESHOLD = -3
_AMD_WITH_BFLOAT16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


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
        return torch.device("mps", 0)
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if not match:
        raise UserError(f"{name!r} is not a device.", "Use auto, cpu, cuda, cuda:N or mps.")
    index = int(match[1] or 0)
    if not gpus:
        raise UserError(
            "PyTorch finds no CUDA GPU or AMD GPU on this machine.", remedy_for_unseen(first_card())
        )
    if index >= gpus:
        raise UserError(f"There is no GPU cuda:{index}.", f"Use one from cuda:0 to cuda:{gpus - 1}.")
    _check_can_compute(device := torch.device("cuda", index))
    return device


def _check_can_compute(device: torch.device) -> None:
    """PyTorch lists a card even if its build has no kernels for it."""
    try:
        ones = torch.ones(8, 8, device=device).add_(1)  # first, since a matrix library may end the process
        (ones @ ones).sum().item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise UserError(f"{device} has no free memory.", "Close other programs that use it.") from None
        kind = "amd" if torch.version.hip else nvidia_kind(torch.cuda.get_device_capability(device))
        reason = str(error).partition("\n")[0][:120]
        raise UserError(
            f"PyTorch {torch.__version__} cannot compute on {torch.cuda.get_device_name(device)}: {reason}.",
            install_torch(kind),
        ) from None


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda" and torch.version.hip:  # every AMD card gives a capability of 9 or more
        return bool(torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_WITH_BFLOAT16))
    return (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8) or (
        device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)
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
