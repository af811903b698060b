"""Holds training to --max-memory."""

import sys

import psutil
import torch

from ..protocol.errors import UserError
from ..train.learner import Learner


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class MemoryCap:
    """A GPU's allocator enforces the cap. On a CPU, each new peak above it halves the micro-batch."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self._limit = limit if device.type == "cpu" else None
        self._peak = 0
        if limit and device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
        elif limit and device.type == "mps":
            torch.mps.set_per_process_memory_fraction(min(1.0, limit / torch.mps.recommended_max_memory()))

    def check(self, learner: Learner) -> None:
        before, self._peak = self._peak, _peak_bytes()
        if self._limit and self._peak > max(self._limit, 1.02 * before) and not learner.use_less_memory():
            raise UserError(
                f"Training takes {self._peak / 1e9:.2f} GB of memory, even one sample at a time.",
                "Raise --max-memory.",
            )
