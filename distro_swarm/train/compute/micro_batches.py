"""Sizes micro-batches by the time and the memory that earlier ones took."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .memory import DeviceMemory

PER_ROUND = 8  # so a peer overruns the round's end by little
FILLED_SHARE = 0.9  # of the room; the rest is lost between the allocator's blocks
MOST_GROWTH = 4


class MicroBatches:
    def __init__(self, memory: DeviceMemory, round_seconds: float, fewest: int, most: int) -> None:
        self.size = 1  # samples on each rank
        self._fewest, self.most = fewest, most
        self.cap = sys.maxsize  # set after running out of memory
        self._memory, self._is_gpu = memory, memory.device.type != "cpu"
        # A GPU has one more in its queue when the time is up.
        self._seconds = round_seconds / PER_ROUND / (2 if self._is_gpu else 1)
        self._room = self._fitting = self._largest = 0
        self._since = 0.0
        self._queued: tuple[Any, int] | None = None

    def begin(self, room: int) -> None:
        self._room, self._since, self._queued = room, time.perf_counter(), None
        self._largest = 0

    @contextmanager
    def measuring(self, count: int) -> Iterator[None]:
        """Wrap each micro-batch in it. It waits for the one before, so a GPU always has work queued."""
        memory, self._largest = self._memory, max(self._largest, count)
        memory.peak()
        before = memory.held()
        yield
        spare = FILLED_SHARE * self._room - max(before, memory.held())
        self._fitting = max(1, int(count * spare / max(memory.peak() - before, 1)))
        self.size = min(self.size, self._fitting) if count == self.size or spare < 0 else self.size
        if self._is_gpu:
            event = getattr(torch, memory.device.type).Event()
            event.record(*[torch.cuda.current_stream(memory.device)] if memory.device.type == "cuda" else [])
            self.end()
            self._queued = event, count
        else:
            self._finished(count)

    def end(self) -> None:
        if self._queued:
            self._queued[0].synchronize()
            self._finished(self._queued[1])
            self._queued = None

    def _finished(self, count: int) -> None:
        started, self._since = self._since, time.perf_counter()
        affordable = int(count * self._seconds / max(self._since - started, 1e-6))
        if affordable < count or count >= self.size:  # a quick remainder says nothing about a full one
            self.size = max(1, min(affordable, MOST_GROWTH * count, self._fitting, self.most, self.cap))

    def shrink(self) -> bool:
        """To half of the largest since `begin`. False if that was the fewest samples already."""
        before = self._largest or self.size
        self.size = self.cap = self._largest = max(1, before // 2)
        return before > self._fewest
