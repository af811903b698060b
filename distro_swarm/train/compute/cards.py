"""The cards that the drivers show, whatever PyTorch sees, and the command that installs PyTorch for them."""

import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pynvml
import torch

from ..installation import TORCH_BACKENDS, torch_requirement

AMD_DRIVER = Path("/dev/kfd")
OLDEST_NEW_NVIDIA = (7, 5)  # Turing


class Card(NamedTuple):
    name: str
    kind: str  # a key of TORCH_BACKENDS


def nvidia_kind(capability: tuple[int, int]) -> str:
    return "nvidia" if capability >= OLDEST_NEW_NVIDIA else "old_nvidia"


def first_card() -> Card | None:
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return Card(pynvml.nvmlDeviceGetName(handle), nvidia_kind(capability))
    except pynvml.NVMLError:
        return Card("an AMD GPU", "amd") if AMD_DRIVER.exists() else None


def install_torch(kind: str) -> str:
    """As a remedy. uv knows where each build is kept, whichever tool made this environment."""
    python = f'"{sys.executable}"' if sys.platform == "win32" else shlex.quote(sys.executable)
    options = f"--python {python} --reinstall-package torch --torch-backend {TORCH_BACKENDS[kind]}"
    return f'Install PyTorch for this card, with uv: uv pip install {options} "{torch_requirement()}"'


def remedy_for_unseen(card: Card | None) -> str:
    """For a card that PyTorch does not find."""
    if card and not (torch.version.hip if card.kind == "amd" else torch.version.cuda):
        return install_torch(card.kind)
    if card and card.kind == "amd":
        return "Check with rocminfo that ROCm supports it, and that you are in the groups render and video."
    if card:
        return f"Update the NVIDIA driver. Or else: {install_torch(card.kind)}"
    return "Install the card's driver (check it with nvidia-smi or rocminfo), or use --device cpu."
