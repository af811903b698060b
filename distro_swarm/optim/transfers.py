"""Copies between host memory and a GPU that do not wait for the GPU to finish its work."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

STAGING_BUFFERS = 4
STAGING_BYTES = 1 << 24


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception type for it. The others, and CUDA's libraries, have a message.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


class unless_out_of_memory(suppress):
    """Leaves the block quietly if memory runs out. Any other error passes."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and is_out_of_memory(error)


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned, if `device` gains from that and the system allows it. PyTorch reuses pinned blocks."""
    if device.type == "cuda":
        with unless_out_of_memory():
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return torch.empty(shape, dtype=dtype, device="cpu")


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """For small things. The caller may change `values` afterwards only if it is on another device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    return host_buffer(tensor.shape, tensor.dtype, device).copy_(tensor).to(device, non_blocking=True)


@dataclass
class _Buffer:
    memory: Tensor
    done: torch.cuda.Event
    delivery: tuple[Tensor, Tensor] | None = None  # where its content belongs, and that content

    def free(self) -> None:
        self.done.synchronize()
        if self.delivery:
            self.delivery[0].copy_(self.delivery[1])
            self.delivery = None


class Staging:
    """Moves large tensors through a few pinned buffers, so that the host's copying overlaps the GPU's.

    Both sides of a copy are contiguous. It crosses in the type that it has on the GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: deque[_Buffer] = deque()

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Returns `target`. One in host memory is whole only after `finish`."""
        if self._device.type != "cuda" or target.device == source.device:
            return target.copy_(source)
        dtype = target.dtype if target.is_cuda else source.dtype
        parts = (tensor.view(-1).split(STAGING_BYTES // dtype.itemsize) for tensor in (target, source))
        for to, part in zip(*parts, strict=True):
            buffer = self._next_buffer()
            staged = buffer.memory.view(dtype)[: len(part)]
            if target.is_cuda:
                to.copy_(staged.copy_(part), non_blocking=True)
            else:
                buffer.delivery = to, staged.copy_(part, non_blocking=True)
            buffer.done.record(torch.cuda.current_stream(self._device))
        return target

    def on_device(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor itself, if it is there already in that type."""
        if tensor.device.type == self._device.type:
            return tensor.to(self._device, dtype)
        target = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self._device)
        return self.copy(target, tensor.contiguous())

    def finish(self) -> None:
        for buffer in self._buffers:
            if buffer.delivery:
                buffer.free()

    def _next_buffer(self) -> _Buffer:
        if len(self._buffers) < STAGING_BUFFERS:
            memory = host_buffer((STAGING_BYTES,), torch.uint8, self._device)
            self._buffers.append(_Buffer(memory, torch.cuda.Event()))
        else:
            self._buffers[0].free()
            self._buffers.rotate(-1)
        return self._buffers[-1]
