"""The exact step, as every backend computes it.

    votes  = Σ over ballots and their entries of ± weight × pattern       integers below 2²⁴, held in fp32
    weight = fp32(fp32(weight × keep) − fp32(votes × scale))

The sum is exact in any order, and the rest is three IEEE 754 operations. A weight nearer to zero than
`SMALLEST` counts as zero, so that no subnormal arises and flush-to-zero modes change nothing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from .basis import SEGMENT
from .coding import Indexed
from .layout import Region

MAX_CONTRIBUTIONS = 4096
MAX_WEIGHT = 64  # 4096 ballots × 64 entries in a segment × 64 = 2²⁴
SMALLEST = 2.0**-100


class Ballot(NamedTuple):
    """A payload's part in a step."""

    indexed: Indexed
    weight: int

    @property
    def basis(self) -> int:
        return self.indexed.payload[0]


class Move(NamedTuple):
    """The part of a step that falls on some lines of one parameter. Both factors are fp32 numbers."""

    region: Region
    weights: Tensor  # the whole parameter, contiguous
    lines: range  # the first starts a segment
    keep: float  # at least 0.5
    scale: float  # 0, or at least SMALLEST

    @property
    def start(self) -> int:
        return self.region.start + self.lines.start * self.region.width

    @property
    def end(self) -> int:
        """The position after its last segment."""
        return self.region.start + (self.lines.stop * self.region.width + SEGMENT - 1 & -SEGMENT)


def in_pieces(moves: Sequence[Move], elements: int) -> Iterator[Move]:
    """The same moves, cut so that each covers about this many weights at most."""
    for move in moves:
        step = max(1, elements // (SEGMENT * move.region.width)) * SEGMENT
        for first in range(0, len(move.lines), step):
            yield move._replace(lines=move.lines[first : first + step])
