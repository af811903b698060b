"""Starts kernels. One launch covers many tensors, whose addresses it reads from a table."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ..basis import HADAMARD, MASKS, SEGMENT
from ..transfers import upload

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
# The interpreter's time goes into starting programs, so it gets fewer and larger ones.
TILE_SEGMENTS = 512 if IS_INTERPRETED else 32
# How the kernels name the types that they read and write.
KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# A fused multiply-add rounds once where the other backends round twice.
OPTIONS = {"enable_fp_fusion": False}


def address(tensor: Tensor) -> int:
    return tensor.data_ptr()


def table(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return upload(np.array(rows, np.int64), device)


@cache
def sign_words(device: torch.device) -> Tensor:
    """For each basis and coefficient, a word with a bit set wherever the pattern is −1."""
    bits = np.packbits(MASKS[:, None] * HADAMARD < 0, axis=2, bitorder="little")
    return upload(bits.view("<i8").reshape(-1), device)


def is_aligned(width: int) -> bool:
    return width % SEGMENT == 0


def tiles(lines: int, width: int) -> int:
    """How many `tiles.tile_of` makes of such a matrix."""
    if is_aligned(width):
        return -(-lines // TILE_SEGMENTS) * (width // SEGMENT)
    return -(-lines * width // (TILE_SEGMENTS * SEGMENT))


def launch(kernel: Any, programs: int, first: Tensor, *arguments: object, **constants: object) -> None:
    # Triton uses the current card, whichever the tensors are on.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[(programs,)](first, *arguments, **constants, **OPTIONS)
