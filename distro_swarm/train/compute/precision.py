"""Computing in 16 bits: which type, how fp16 keeps its range, and how a CPU keeps its speed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .device import has_bfloat16

FIRST_SCALE, LEAST_SCALE, MOST_SCALE = 2.0**14, 2.0**-6, 2.0**20
CALM_BATCHES = 200
STRIP_ELEMENTS = 1 << 22

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def compute_type(device: torch.device, *, must_be_small: bool = False) -> torch.dtype:
    if has_bfloat16(device) or (must_be_small and device.type == "cpu"):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" or must_be_small else torch.float32


class _WideProducts(TorchDispatchMode):
    """Most CPUs multiply 16-bit matrices many times slower than they convert them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype.itemsize != 2:
            return func(*args, **kwargs or {})
        if func is torch.ops.aten.mm.default:
            return _product_in_strips(*args)
        return func(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)


def _product_in_strips(left: Tensor, right: Tensor) -> Tensor:
    """So that an embedding table is never whole in fp32."""
    (rows, inner), columns = left.shape, right.shape[1]
    product = left.new_empty(rows, columns)
    out, long, short = (product, left, right) if rows >= columns else (product.T, right.T, left.T)
    wide, step = short.float(), max(1, STRIP_ELEMENTS // max(inner, min(rows, columns), 1))
    for first in range(0, len(long), step):
        out[first : first + step] = long[first : first + step].float() @ wide
    return product


@contextmanager
def computing_in(dtype: torch.dtype, device: torch.device, *, is_forward: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        if dtype != torch.float32 and is_forward:
            stack.enter_context(torch.autocast(device.type, dtype))
        if dtype != torch.float32 and device.type == "cpu":
            stack.enter_context(_WideProducts())
        yield


class LossScale:
    """Keeps fp16 gradients in range. An update holds only directions, so nothing is ever scaled back."""

    def __init__(self, dtype: torch.dtype, token_cap: int) -> None:
        self._is_needed, self._token_cap = dtype == torch.float16, token_cap
        self._scale, self._calm = FIRST_SCALE, 0

    @property
    def factor(self) -> float:
        """For a summed loss."""
        return self._scale / self._token_cap if self._is_needed else 1.0

    def lower(self) -> bool:
        """False if the scale is not what overflowed."""
        if not self._is_needed or self._scale <= LEAST_SCALE:
            return False
        self._scale, self._calm = self._scale / 4, 0
        return True

    def note_success(self) -> None:
        self._calm += 1
        if self._calm == CALM_BATCHES:
            self._scale, self._calm = min(2 * self._scale, MOST_SCALE), 0
