"""The payload: Rice-coded gaps between sorted positions, each with a sign.

    basis (1 byte) | count (little-endian) | count × (sign, low bits of the gap) | the gaps' rests in unary

Bits fill each byte from its low end, and zeros pad the payload to its fixed size. With the two parts of
the code kept apart, both directions are a few array operations. An *entry* is 2 × position + (1 if
the coefficient is negative).
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK_BITS = 512  # of the unary part, between two rows of an index

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Code:
    universe: int  # positions are below this
    size: int  # bytes of a payload
    count: int  # the most entries in a payload; about this many fit if they are spread at random
    low_bits: int

    SMALLEST_USEFUL: ClassVar[int] = 16

    @classmethod
    @lru_cache(maxsize=256)
    def fitting(cls, universe: int, size: int) -> Self:
        """Integer arithmetic only, since peers must agree on the result."""
        room = 8 * (size - _header_bytes(size))
        count, low_bits = max((_typical_count(universe, room, bits), bits) for bits in range(40))
        return cls(universe, size, count, low_bits)

    @property
    def header_bytes(self) -> int:
        return _header_bytes(self.size)

    def surplus(self, entries: Tensor) -> int:
        """How many of these sorted entries must go, whichever they are, for the rest to fit."""
        bits = int((_gaps(entries) >> self.low_bits).sum()) + len(entries) * (self.low_bits + 2)
        excess = bits - 8 * (self.size - self.header_bytes)
        # Two gaps that merge may need one more unary bit than they did apart.
        return max(0, -(-excess // (self.low_bits + 1)), len(entries) - self.count)

    def encode(self, basis: int, entries: Tensor) -> bytes:
        """`entries` are sorted, at distinct positions, and have no surplus."""
        device, width, gaps = entries.device, self.low_bits + 1, _gaps(entries)
        bits = torch.zeros(8 * (self.size - self.header_bytes), dtype=torch.uint8, device=device)
        fields, rests = bits.tensor_split([len(entries) * width])
        values = gaps << 1 | entries & 1
        for bit in range(width):
            fields[bit::width] = values >> bit & 1
        rests.index_fill_(0, ((gaps >> self.low_bits) + 1).cumsum(0) - 1, 1)
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        body = (bits.view(-1, 8) << shifts).sum(1, dtype=torch.uint8)
        return (
            bytes([basis])
            + len(entries).to_bytes(self.header_bytes - 1, "little")
            + body.cpu().numpy().tobytes()
        )

    def declared_count(self, payload: bytes) -> int:
        """0 for a payload of the wrong size or with too many entries."""
        count = int.from_bytes(payload[1 : self.header_bytes], "little")
        return count if len(payload) == self.size and count <= self.count else 0

    def unary_start(self, count: int) -> int:
        """In bits from the payload's start."""
        return 8 * self.header_bytes + count * (self.low_bits + 1)

    def index(self, payload: bytes) -> "Indexed | None":
        """`None` if the payload has no entries, or is malformed."""
        count = self.declared_count(payload)
        marks = _marks(payload, self.unary_start(count), 8 * len(payload))
        if not count or len(marks) != count:
            return None
        lows = np.append(0, ((self._fields(payload, 0, count) >> 1) + 1).cumsum())
        if (marks[-1] + 1 - count << self.low_bits) + lows[-1] > self.universe:
            return None
        bits = np.arange(marks[-1] // CHUNK_BITS + 2) * CHUNK_BITS
        before = marks.searchsorted(bits)
        return Indexed(self, payload, before, (bits - before << self.low_bits) + lows[before])

    def decode(self, payload: bytes, device: torch.device) -> Tensor | None:
        """The sorted entries, or `None` if there are none or the bytes are malformed."""
        indexed = self.index(payload)
        return torch.from_numpy(indexed.entries(0, self.universe)).to(device) if indexed else None

    def _fields(self, payload: bytes, first: int, end: int) -> Integers:
        """The sign and low bits of those entries."""
        start, stop = self.unary_start(first), self.unary_start(end)
        padded = bytes(payload[start >> 3 : (stop >> 3) + 1]) + bytes(8)  # it may be a mapped file
        words: Integers = np.ndarray(len(padded) - 7, "<i8", padded, strides=(1,))  # one at every byte
        bits = np.arange(start & 7, stop - (start & -8), self.low_bits + 1)
        fields: Integers = words[bits >> 3] >> (bits & 7) & (2 << self.low_bits) - 1
        return fields


class Indexed(NamedTuple):
    """A valid payload that can be read from any position, so that nobody need hold all of its entries.

    Its unary part is cut into chunks. The arrays have one item for each, and one for the end.
    """

    code: Code
    payload: bytes
    before: Integers  # how many entries the earlier chunks hold
    floors: Integers  # a position above all of those, and not above any later one

    @property
    def unary_start(self) -> int:
        return self.code.unary_start(int(self.before[-1]))

    def chunks(self, firsts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        """For ranges of positions, the ranges of chunks that hold their entries."""
        return self.floors.searchsorted(firsts, "right") - 1, self.floors[:-1].searchsorted(ends)

    def entries(self, first: int, end: int) -> Integers:
        """Those whose position is in this range, sorted."""
        (low,), (high,) = self.chunks(np.array([first]), np.array([end]))
        start = self.unary_start
        marks = _marks(self.payload, start + low * CHUNK_BITS, start + high * CHUNK_BITS)
        fields = self.code._fields(self.payload, self.before[low], self.before[high])
        positions = (marks - np.arange(len(marks)) << self.code.low_bits) + ((fields >> 1) + 1).cumsum()
        positions += self.floors[low] - 1
        entries: Integers = (positions << 1 | fields & 1)[slice(*positions.searchsorted([first, end]))]
        return entries


def _marks(payload: bytes, first: int, end: int) -> Integers:
    """Where the ones are in that range of bits, counted from its start."""
    bits = np.unpackbits(np.frombuffer(payload, np.uint8)[first >> 3 : (end >> 3) + 1], bitorder="little")
    return np.flatnonzero(bits[first & 7 :][: end - first].view(bool))


def _header_bytes(size: int) -> int:
    return 1 + -(-(4 * size).bit_length() // 8)  # an entry takes at least two bits


def _typical_count(universe: int, room: int, low_bits: int) -> int:
    """The most entries whose expected length fits, and 0 unless any single entry does."""
    if room < low_bits + 2 + (universe >> low_bits) or universe >> low_bits == 0:
        return 0
    one = 1 << 64  # fixed point
    fits, too_many = 1, min(universe, room // (low_bits + 2)) + 1
    while too_many - fits > 1:
        count = (fits + too_many) // 2
        long_gap = one - count * one // universe  # the chance of a gap of 2 ** low_bits or more
        for _ in range(low_bits):
            long_gap = long_gap * long_gap // one
        if count * (low_bits + 2) + count * long_gap // (one - long_gap) <= room:
            fits = count
        else:
            too_many = count
    return fits


def _gaps(entries: Tensor) -> Tensor:
    return (entries >> 1).diff(prepend=entries.new_full((1,), -1)) - 1
