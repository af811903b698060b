"""Evens out a gradient's singular values, so that a few steep directions do not take the whole payload."""

from collections.abc import Sequence

import torch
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


def whiten(tall: Tensor) -> Tensor:
    """(lines, width) of norm at most 1 → the same shape in fp32, each block's columns near orthonormal."""
    has_bf16 = tall.is_cuda and torch.cuda.get_device_capability(tall.device) >= (8, 0)
    tall = tall.to(torch.bfloat16 if has_bf16 else torch.float32)
    blocks = [_orthogonalize(x) for x in tall.tensor_split(-(-tall.shape[1] // MAX_BLOCK), 1)]
    return (torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]).float()


def _orthogonalize(x: Tensor) -> Tensor:
    gram = x.T @ x  # (width, width)
    bound = gram.norm().clamp_min(1e-30)  # of the largest squared singular value
    x, gram = x * bound.rsqrt(), gram / bound
    # Several steps can run on the small Gram matrix alone, for as long as its rounding errors stay small.
    at_once = 3 if x.dtype == torch.float32 and x.shape[0] >= 2 * x.shape[1] else 1
    for first in range(0, len(STEPS), at_once):
        x = x @ _factor(x.T @ x if first else gram, STEPS[first : first + at_once])
    return x


def _factor(gram: Tensor, steps: Sequence[tuple[float, float, float]]) -> Tensor:
    """What these steps multiply the matrix by."""
    (a, b, c), *later = steps
    factor = gram.addmm(gram, gram, beta=b, alpha=c)
    factor.diagonal().add_(a)
    return factor @ _factor(factor @ gram @ factor, later) if later else factor
