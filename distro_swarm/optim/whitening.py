"""Evens out a gradient's singular values, so that a few steep directions do not take the whole payload."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_BLOCK = 512  # wider matrices are whitened in blocks of columns, which caps the cost per parameter

# Newton-Schulz steps s → a·s + b·s³ + c·s⁵. Each is the minimax fit to a constant on what the one before
# leaves, with 2% of room above for rounding. Together they take [0.001, 1] to [0.73, 1].
STEPS = (
    (4.0582, -11.0013, 7.7306),
    (4.0582, -11.0013, 7.7306),
    (4.0582, -11.0013, 7.7306),
    (3.9155, -9.9425, 6.8448),
    (3.2235, -5.7601, 3.4642),
)


def whiten(talls: Tensor) -> Tensor:
    """(matrices, lines, width), each of norm at most 1 → the same, each block's columns near orthonormal.

    Every device gives it fp32. bf16 trains no worse, but needs twice the operations, and lifts its own
    rounding errors in a gradient of low rank.
    """
    matrices, lines, width = talls.shape
    count = -(-width // MAX_BLOCK)
    padded = F.pad(talls, (0, -width % count)) if width % count else talls
    blocks = padded.reshape(matrices, lines, count, -1).transpose(1, 2).flatten(0, 1)
    del talls, padded  # so that a caller who lets go of them needs room for two stacks, not three
    gram = blocks.mT.bmm(blocks)
    bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp_min_(1e-30)  # of the squared singular values
    # Several steps can run on the small Gram matrix alone, for as long as its rounding errors stay small.
    at_once = 3 if blocks.dtype == torch.float32 and lines >= 2 * blocks.shape[2] else 1
    blocks = blocks.bmm(_factor(gram / bound, STEPS[:at_once]).mul_(bound.rsqrt()))
    for first in range(at_once, len(STEPS), at_once):
        blocks = blocks.bmm(_factor(blocks.mT.bmm(blocks), STEPS[first : first + at_once]))
    return blocks.view(matrices, count, lines, -1).transpose(1, 2).flatten(2)[..., :width].contiguous()


def _factor(gram: Tensor, steps: Sequence[tuple[float, float, float]]) -> Tensor:
    """What these steps multiply the matrices by."""
    (a, b, c), *later = steps
    factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
    factor.diagonal(0, 1, 2).add_(a)
    return factor.bmm(_factor(factor.bmm(gram).bmm(factor), later)) if later else factor
