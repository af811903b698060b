"""The transform: a Hadamard matrix over segments of 64 weights, behind one of 256 masks of random signs.

A payload names its basis. A fixed basis runs out of large coefficients as they are sent; a fresh one
offers new ones every round. The entries are ±1, so sums of patterns are exact in any order.
"""

import hashlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .transfers import upload

SEGMENT = 64
BASES = 256
PATTERN_NORM = 8  # √SEGMENT

_index = np.arange(SEGMENT, dtype=np.uint8)
_parity = np.unpackbits((_index[:, None] & _index)[..., None], axis=-1).sum(-1) % 2
HADAMARD = 1 - 2 * _parity.astype(np.float32)  # (coefficient, place), symmetric

_mask_bytes = hashlib.shake_128(b"distro-basis/1").digest(BASES * SEGMENT // 8)
MASKS = 1 - 2 * np.unpackbits(np.frombuffer(_mask_bytes, np.uint8)).astype(np.float32).reshape(BASES, SEGMENT)


@cache
def patterns(device: torch.device) -> Tensor:
    """(basis, coefficient, place): what each coefficient adds to its segment."""
    return upload(MASKS[:, None] * HADAMARD, device)
