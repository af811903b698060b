"""Evens out a gradient's singular values, so that a few steep directions do not take the whole payload."""

import torch
from torch import Tensor

MAX_BLOCK = 1024  # wider matrices are whitened in blocks of columns, which caps the cost per parameter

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
    fast = tall.is_cuda and torch.cuda.get_device_capability(tall.device) >= (8, 0)
    blocks = tall.to(torch.bfloat16 if fast else torch.float32).tensor_split(
        -(-tall.shape[1] // MAX_BLOCK), 1
    )
    return (
        torch.cat([_orthogonalize(x) for x in blocks], 1) if blocks[1:] else _orthogonalize(blocks[0])
    ).float()


def _orthogonalize(x: Tensor) -> Tensor:
    gram = x.T @ x  # (width, width)
    bound = gram.norm().clamp_min(1e-30)  # of the largest squared singular value
    x, gram = x * bound.rsqrt(), gram / bound
    for index, (a, b, c) in enumerate(STEPS):
        if index:
            gram = x.T @ x
        x = x.addmm(x, gram.addmm(gram, gram, beta=b, alpha=c), beta=a)
    return x
