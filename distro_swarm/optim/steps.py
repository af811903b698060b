"""The exact step, as both implementations compute it.

    votes  = Σ over ballots and their entries of ± weight × pattern       integers below 2²⁴, held in fp32
    weight = fp32(fp32(weight × keep) − fp32(votes × scale))

The sum is exact in any order, and the rest is three IEEE 754 operations. A weight nearer to zero than
`SMALLEST` counts as zero, so that no subnormal arises and flush-to-zero modes change nothing.
"""

from typing import NamedTuple

from torch import Tensor

from .layout import Slot

MAX_CONTRIBUTIONS = 4096
MAX_WEIGHT = 64  # 4096 ballots × 64 entries in a run × 64 = 2²⁴
SMALLEST = 2.0**-100


class Ballot(NamedTuple):
    """A decoded payload."""

    entries: Tensor
    basis: int
    weight: int


class Move(NamedTuple):
    """One parameter's part of a step. Both factors are fp32 numbers."""

    slot: Slot
    tall: Tensor  # a view of the weights
    keep: float  # at least 0.5
    scale: float  # 0, or at least SMALLEST
