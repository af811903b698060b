"""How much memory a device has, how much of it is free, and how much this process holds."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ...protocol.limits import MIB

LEFT_ON_CARD = 256 * MIB  # for the desktop, and for what CUDA's libraries take beside PyTorch
OWN_GROUPS, GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()  # past this, macOS swaps
    return min([psutil.virtual_memory().total, *_group_limits()])


def _group_limits() -> list[int]:
    """Of this process's control group and of every one above it, as a container or systemd sets them."""
    limits = []
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        if not controllers or "memory" in controllers.split(","):
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    limits.append(int((GROUP_ROOT / folder / level / name).read_text()))
    return limits


class DeviceMemory:
    """All figures are bytes. `limit` is the user's own."""

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        self.device, self.limit = device, limit
        self._total = total_memory(device)
        self.ceiling = min(self._total, limit or self._total)  # with no other program running
        self.highest = 0  # the most that `peak` has returned; its reader resets it
        self._noted = 0

    def held(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.current_allocated_memory()
        return psutil.Process().memory_info().rss

    def room(self) -> int:
        """The most that this process can hold now, beside what other programs have taken."""
        if self.device.type == "cuda":
            free = torch.cuda.mem_get_info(self.device)[0] - LEFT_ON_CARD
            return max(0, min(self.ceiling, free + torch.cuda.memory_reserved(self.device)))
        own = torch.mps.driver_allocated_memory() if self.device.type == "mps" else self.held()
        return min(self.ceiling, psutil.virtual_memory().available + own)

    def enforce(self, room: int) -> None:
        """Makes a GPU's allocator fail past `room`. Windows and macOS would spill to slow memory instead."""
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(room / self._total, self.device)
        elif self.device.type == "mps":
            torch.mps.set_per_process_memory_fraction(max(room, 1) / self._total)

    def note(self) -> None:
        """Call it where the most is held. Only CUDA keeps track of that by itself."""
        self._noted = max(self._noted, self.held())

    def peak(self) -> int:
        """Since the last call."""
        peak, self._noted = max(self._noted, self.held()), 0
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        self.highest = max(self.highest, peak)
        return peak
