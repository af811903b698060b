"""Chooses each device's backend. One is used only after it has passed the self-test."""

import os
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..protocol.errors import UserError
from . import plain
from .interface import Backend
from .selftest import fault_of
from .transfers import is_out_of_memory

# Below this a plain step takes a few milliseconds, and loading or compiling kernels would not pay.
COMPILE_FROM_PARAMETERS = 2_000_000
OLDEST_TRITON_CARD = (7, 5)
CPU = torch.device("cpu")

_CALLED = {
    "triton": "the Triton kernels",
    "numba": "the CPU kernels",
    "plain": "plain PyTorch",
    "cpu": "the CPU",
}


class Kernels(NamedTuple):
    name: str  # triton, numba, plain, or cpu: the device computes updates, and the CPU applies them
    backend: Backend
    fallback: str = ""  # why these and not better ones, as whole sentences


_wanted: dict[torch.device, str] = {}
_chosen: dict[tuple[torch.device, str], Kernels] = {}


def use_kernels(device: torch.device, wanted: str = "auto") -> Kernels:
    """Tests the device now, and holds to the result in this process. `wanted` is auto, triton or plain."""
    if wanted == "triton" and device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    _wanted[device] = wanted
    return kernels_for(device)


def _first_choice(device: torch.device, parameters: int) -> str:
    if (wanted := _wanted.get(device, "auto")) != "auto":
        return wanted
    if device.type == "cpu":
        return "numba" if parameters >= COMPILE_FROM_PARAMETERS else "plain"
    return "triton" if device.type == "cuda" else "plain"


def kernels_in_use(device: torch.device, parameters: int) -> str:
    """Their name, at once: kernels that are yet to be loaded are expected to pass."""
    first = _first_choice(device, parameters)
    return _chosen[device, first].name if (device, first) in _chosen else first


def kernels_for(device: torch.device, parameters: int = 0) -> Kernels:
    """Raises `UserError` if not even the CPU gives the right bits."""
    key = device, _first_choice(device, parameters)
    if key not in _chosen:
        _chosen[key] = _first_that_passes(*key)
    return _chosen[key]


def backend_for(device: torch.device, parameters: int = 0) -> Backend:
    is_new = (device, _first_choice(device, parameters)) not in _chosen
    kernels = kernels_for(device, parameters)
    if is_new and kernels.fallback:
        warnings.warn(kernels.fallback, RuntimeWarning, stacklevel=2)
    return kernels.backend


def _first_that_passes(device: torch.device, first: str) -> Kernels:
    faults: list[str] = []
    for name in dict.fromkeys([first, "plain", "plain" if device.type == "cpu" else "cpu"]):
        try:
            backend = _load(name, device)
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                fault = fault_of(backend, device, applies_only=name == "cpu")
        except Exception as error:  # a compiler or a driver can fail in any way
            if is_out_of_memory(error):
                raise
            fault = f"{error!s:.200}".strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if not fault:
            using = f"Rounds are applied with {_CALLED[name]} instead, to the same weights."
            return Kernels(name, backend, " ".join([*faults, using]) if faults else "")
        faults.append(f"{device} cannot use {_CALLED[name]}: {fault}.")
    raise UserError(
        f"This machine fails the self-test. {' '.join(faults)}",
        "Reinstall PyTorch. If that does not help, test the machine's memory.",
    )


def _load(name: str, device: torch.device) -> Backend:
    if name == "cpu":
        return cast(
            Backend, SimpleNamespace(**vars(plain) | {"step": plain.step_on_host, "digests": _on_host})
        )
    if name == "triton" and device.type == "mps":
        raise RuntimeError("Triton does not support Apple GPUs")
    if name == "triton" and device.type == "cuda" and not _has_triton(device):
        raise RuntimeError("Triton does not support this card")
    module = {"triton": ".gpu.backend", "numba": ".fast", "plain": ".plain"}[name]
    return cast(Backend, import_module(module, __package__))


def _has_triton(device: torch.device) -> bool:
    """Asked first because, for a card that it does not know, the compiler may end the process."""
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.startswith(
            ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
        )
    return torch.cuda.get_device_capability(device) >= OLDEST_TRITON_CARD


def _on_host(tensors: Sequence[Tensor]) -> list[str]:
    return list(map(plain.digest_on_host, tensors))
