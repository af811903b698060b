"""Keeps a peer training while other programs take its device's memory and give it back."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ...optim.transfers import unless_out_of_memory
from ...protocol.errors import UserError
from ...protocol.manifest import Manifest
from ...protocol.reports import Notice
from ...train.compute.device import release_memory, return_freed_tensors
from ...train.compute.memory import DeviceMemory
from ...train.compute.memory_modes import OFFLOADED, STREAMED, MemoryMode, modes_on
from ...train.learner import Learner, TooLittleMemory
from ..resources.budget import choose_mode, streaming_budget

CALM_BATCHES = 8  # before it tries for more memory again; twice as many after each failed try
MOST_CALM_BATCHES = 512
ALONE_SHARE = 0.85  # with this much of the ceiling free, waiting would not bring enough more

T = TypeVar("T")


class MemoryManager:
    def __init__(
        self,
        manifest: Manifest,
        memory: DeviceMemory,
        report: Callable[[Notice], None],
        *,
        applies_on_cpu: bool,
        may_stream: bool = False,
        must_stream: bool = False,
    ) -> None:
        self._may_stream, self._must_stream = may_stream, must_stream
        self._manifest, self._memory, self._report = manifest, memory, report
        self._is_gpu = memory.device.type == "cuda"
        self._choices = [one for one in modes_on(is_gpu=self._is_gpu) if one.is_split or not applies_on_cpu]
        self._calm, self._calm_needed = 0, CALM_BATCHES
        self._has_trained = self._has_just_grown = False

    def open(self, build: Callable[[MemoryMode], Learner]) -> Learner | None:
        """None while other programs leave too little memory."""
        if self._memory.limit or self._affordable().is_split:
            return_freed_tensors()
        # By what the device has with no other program running, since a peer that streams cannot stop.
        fitting = choose_mode(
            self._manifest, self._memory.ceiling, is_gpu=self._is_gpu, may_stream=self._may_stream
        )
        streams = self._must_stream or fitting.is_streamed
        for mode in [STREAMED] if streams else self._choices[self._choices.index(self._affordable()) :]:
            self._memory.enforce(self._memory.room())
            try:
                learner = build(mode)
            except TooLittleMemory:
                if mode in (OFFLOADED, STREAMED) and not self._may_pass():
                    raise
            else:
                if mode.is_lean and not self._must_stream:
                    self._report(Notice("memory", f"Memory is short, so this peer trains {mode.name}."))
                return learner
            release_memory(self._memory.device)
        return None

    def train(self, learner: Learner, compute: Callable[[], T]) -> T | None:
        """None while other programs leave too little memory. Raises `UserError` if it can never fit."""
        self._use_more_if_calm(learner)
        failures, self._memory.highest = learner.memory_failures, 0
        while True:
            try:
                result = compute()
                break
            except TooLittleMemory:
                if not (can_go_on := self._step_down(learner)) and not self._may_pass():
                    raise
            if not can_go_on:
                self._note_calm(False)
                return None
        self._has_trained = True
        self._note_calm(not self._mend_excess(learner) and learner.memory_failures == failures)
        return result

    def host_budget(self) -> int:
        """The ordinary memory that streaming may take."""
        is_cpu = self._memory.device.type == "cpu"
        host = self._memory if is_cpu else DeviceMemory(torch.device("cpu"))
        return streaming_budget(self._manifest, host.room(), is_gpu=not is_cpu)

    def _may_pass(self) -> bool:
        return self._has_trained or self._memory.room() < ALONE_SHARE * self._memory.ceiling

    def _affordable(self) -> MemoryMode:
        best = choose_mode(self._manifest, self._memory.room(), is_gpu=self._is_gpu)
        return best if best in self._choices else self._choices[0]

    def _mend_excess(self, learner: Learner) -> bool:
        """A CPU has no allocator to hold it to --max-memory, so it is checked after each batch."""
        memory = self._memory
        if memory.device.type != "cpu" or not memory.limit or memory.highest <= memory.limit:
            return False
        if not (learner.use_less_memory() or self._step_down(learner)):
            raise UserError(
                f"Training takes {memory.highest / 1e9:.2f} GB of memory, even one sample at a time.",
                "Raise --max-memory.",
            )
        return True

    def _note_calm(self, is_calm: bool) -> None:
        if self._has_just_grown:
            self._calm_needed = CALM_BATCHES if is_calm else min(2 * self._calm_needed, MOST_CALM_BATCHES)
        self._calm, self._has_just_grown = self._calm + 1 if is_calm else 0, False

    def _use_more_if_calm(self, learner: Learner) -> None:
        if self._calm < self._calm_needed:
            return
        self._calm, now, best = 0, learner.mode, self._affordable()
        if learner.can_change_mode and self._choices.index(best) < self._choices.index(now):
            self._has_just_grown = True
            if self._set_mode(learner, best):
                self._report(Notice("memory", f"Memory is free again, so this peer trains {best.name}."))
            elif not self._set_mode(learner, now):
                self._step_down(learner)
        self._has_just_grown |= learner.use_more_memory()

    def _step_down(self, learner: Learner) -> bool:
        if not learner.can_change_mode:
            return False
        now, host = learner.mode, DeviceMemory(torch.device("cpu"))
        for lower in self._choices[self._choices.index(now) + 1 :]:
            moved = _kept_on_host(lower) - _kept_on_host(now) if self._is_gpu else 0
            if moved * self._manifest.parameters > host.room() - host.held():
                return False
            if self._set_mode(learner, lower):
                self._report(Notice("memory", f"Memory ran out, so this peer now trains {lower.name}."))
                return True
        return False

    def _set_mode(self, learner: Learner, mode: MemoryMode) -> bool:
        self._memory.enforce(self._memory.room())
        with unless_out_of_memory():
            learner.set_mode(mode)
            return True
        return False


def _kept_on_host(mode: MemoryMode) -> int:
    return 4 * mode.is_split + 2 * mode.is_offloaded
