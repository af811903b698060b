"""The DCT over tiles of a matrix. Edge tiles are smaller."""

import math
from functools import cache

import torch
from torch import Tensor

from .layout import TILE


@cache
def _basis(size: int) -> Tensor:
    """[frequency, place], scaled by 512 and rounded, so that integer inputs give integer outputs."""
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi / size * index[:, None] * (index + 0.5)) * math.sqrt(2 / size)
    basis[0] /= math.sqrt(2)
    return (512 * basis).round()


def transform(matrix: Tensor, inverse: bool) -> Tensor:
    for _ in range(2):
        whole = matrix.shape[1] // TILE * TILE
        parts = []
        for part in (matrix[:, :whole], matrix[:, whole:]):
            if size := min(TILE, part.shape[1]):
                basis = _basis(size).to(matrix) / 512
                parts.append((part.reshape(-1, size) @ (basis if inverse else basis.T)).view(part.shape))
        matrix = torch.cat(parts, 1).T
    return matrix.contiguous()
