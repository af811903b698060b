"""Host memory for a model of any size: ordinary memory up to a budget, and mapped files beyond it."""

import math
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...protocol.limits import GIB, MIB

FILE_BYTES = GIB  # each mapping holds a file open, so many tensors share one
LEAST_MAPPED_BYTES = MIB
RESIDENT_BYTES = 192 * MIB  # of mapped pages, before they are handed back to the system
TRIM_SECONDS = 0.02
COMMAND_BUDGET = GIB  # for founding, verifying and exporting


class Spill:
    """The files have no name, so they vanish however the process ends."""

    def __init__(self, folder: Path | None = None, budget: int = COMMAND_BUDGET) -> None:
        """With no `folder` that it can write to, it never spills."""
        self._folder, self._left = folder if folder and os.access(folder, os.W_OK) else None, budget
        self._newest: tuple[IO[bytes], mmap.mmap] | None = None
        self._used = 0  # of the newest file
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._trimmer: threading.Thread | None = None

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, *, reserve: int = 0) -> Tensor:
        """`reserve` bytes of the budget are left for tensors that are written more often."""
        size = math.prod(shape) * dtype.itemsize
        if self._fits(size, reserve):
            return torch.zeros(shape, dtype=dtype, device="cpu")
        return self._mapped(size).view(dtype).view(shape)

    def holding(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy."""
        return self.zeros(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())

    def _fits(self, size: int, reserve: int = 0) -> bool:
        if fits := self._folder is None or size < LEAST_MAPPED_BYTES or size + reserve <= self._left:
            self._left -= size
        return fits

    def _mapped(self, size: int) -> Tensor:
        if not self._newest or self._used + size > len(self._newest[1]):
            file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            file.truncate(max(size, FILE_BYTES))
            if self._newest:
                self._newest[0].close()
            self._newest, self._used = (file, mmap.mmap(file.fileno(), 0)), 0
            self._mappings.add(self._newest[1])
            weakref.finalize(self, file.close)
        start, (backing, mapping) = self._used, self._newest
        self._used += size + -size % mmap.PAGESIZE
        if hasattr(os, "posix_fallocate"):  # on a full disk, a write to the mapping would kill the process
            os.posix_fallocate(backing.fileno(), start, size)
        if hasattr(mmap, "MADV_DONTNEED") and not (self._trimmer and self._trimmer.is_alive()):
            self._trimmer = threading.Thread(
                target=_trim, args=(self._mappings,), name="trimming", daemon=True
            )
            self._trimmer.start()
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=size)

    def building(self) -> AbstractContextManager[None]:
        """Takes in each parameter as a model that is being built registers it."""
        seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # a tied one comes twice

        def take(parameter: nn.Parameter) -> nn.Parameter:
            is_new = parameter.is_cpu and parameter.untyped_storage() not in seen
            if is_new and not self._fits(parameter.nbytes):
                parameter.data = (
                    self._mapped(parameter.nbytes)
                    .view(parameter.dtype)
                    .view(parameter.shape)
                    .copy_(parameter.data)
                )
            seen.add(parameter.untyped_storage())
            return parameter

        return _registering(take)


def _trim(mappings: "weakref.WeakSet[mmap.mmap]") -> None:
    """Keeps mapped pages from adding up in this process. The system caches them while it has room."""
    process, low = psutil.Process(), math.inf
    while mappings:
        low = min(low, resident := process.memory_info().rss)
        if resident > low + RESIDENT_BYTES:
            _hand_back(mappings)
            low = process.memory_info().rss
        time.sleep(TRIM_SECONDS)


def _hand_back(mappings: "weakref.WeakSet[mmap.mmap]") -> None:
    with suppress(RuntimeError):  # another was added just now
        for mapping in list(mappings):
            mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def _registering(change: Callable[[nn.Parameter], nn.Parameter]) -> Iterator[None]:
    thread = threading.get_ident()  # the hook is global

    def hook(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return change(parameter) if threading.get_ident() == thread else None

    with nn.modules.module.register_module_parameter_registration_hook(hook):
        yield


class _SkippingMetaDraws(TorchFunctionMode):
    """To draw a tensor that has no values, PyTorch would import its compiler, which takes 150 MB."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def weightless() -> Iterator[None]:
    """A model that is built inside has real buffers, and parameters that take no memory until `fill`."""
    with (
        _registering(lambda one: one if one.is_meta else nn.Parameter(one.to("meta"), one.requires_grad)),
        _SkippingMetaDraws(),
    ):
        yield


def fill(model: nn.Module, make: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Gives each parameter the tensor that `make` returns for it. Tied ones stay tied."""
    made = {one: nn.Parameter(make(name, one), one.requires_grad) for name, one in model.named_parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, made[parameter])
