"""What a training device is called, how much memory it has, and what energy it uses."""

import platform
import time
from collections.abc import Callable
from functools import partial

import pynvml
import torch

from ...optim.backend import kernels_in_use
from ...train.compute.memory import total_memory
from ...train.compute.precision import compute_type
from ..status import Hardware
from .budget import Room


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else f"CPU ({platform.machine()})"


def memory_room(device: torch.device, max_memory: int | None) -> tuple[int, str]:
    """What a peer could have with no other program running."""
    total, source = total_memory(device), "this machine" if device.type == "cpu" else device_name(device)
    return (
        (max_memory, "--max-memory allows") if max_memory and max_memory < total else (total, f"{source} has")
    )


def room_for(device: torch.device, max_memory: int | None, disk: tuple[int, str], ranks: int = 1) -> Room:
    memory, source = memory_room(device, max_memory)
    is_gpu = device.type == "cuda"
    if is_gpu and ranks > 1:
        memory, source = memory * ranks, f"{ranks} ranks have"
    return Room(memory, source, *disk, is_gpu, memory_room(torch.device("cpu"), None)[0])


def flops_of(device: torch.device) -> float:
    """Measured on products of two matrices, in the type that it trains in."""
    side, count = 512 if device.type == "cpu" else 4_096, 16
    matrix, seconds = torch.ones(side, side, dtype=compute_type(device), device=device), 0.0
    for _ in range(2):  # the first loads the libraries
        started = time.perf_counter()
        float(sum((matrix @ matrix)[0, 0] for _ in range(count)))
        seconds = time.perf_counter() - started
    return count * 2 * side**3 / seconds


def energy_meter(gpu_uuid: str) -> Callable[[], float | None]:
    """Joules since this call. NVML counts the whole card, and only from Volta on."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_uuid}")  # its order differs from CUDA's
        start = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return lambda: None

    def joules() -> float | None:
        try:
            return max(0.0, float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - start) / 1000)
        except pynvml.NVMLError:
            return None

    return joules


def describe_hardware(device: torch.device) -> Hardware:
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None) if device.type == "cuda" else None
    joules = energy_meter(str(uuid)) if uuid else lambda: None
    return Hardware(device_name(device), joules, partial(kernels_in_use, device))
