"""The pattern table as the kernels read it."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..basis import HADAMARD, MASKS
from ..transfers import upload


@cache
def sign_words(device: torch.device) -> Tensor:
    """For each basis and coefficient, a word with a bit set wherever the pattern is −1."""
    bits = np.packbits(MASKS[:, None] * HADAMARD < 0, axis=2, bitorder="little")
    return upload(bits.view("<i8").reshape(-1), device)
