"""What a forward pass keeps for the backward pass, measured without keeping it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakSet

import torch
from torch import Tensor


class _Needed(Exception):
    """The forward pass takes a gradient of its own."""


def activation_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    seen, total = WeakSet(weight.untyped_storage() for weight in weights), 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            total += storage.nbytes()

    def refuse(_: None) -> Tensor:
        raise _Needed

    with suppress(_Needed), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, refuse):
        forward()
    return total
