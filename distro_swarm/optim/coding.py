"""The payload: Rice-coded gaps between sorted positions, each with a sign.

    basis (1 byte) | count (little-endian) | count × (sign, low bits of the gap) | the gaps' rests in unary

Bits fill each byte from its low end, and zeros pad the payload to its fixed size. With the two parts of
the code kept apart, both directions are a few tensor operations. An *entry* is 2 × position + (1 if
the coefficient is negative).
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Code:
    universe: int  # positions are below this
    size: int  # bytes of every payload
    count: int  # the most entries in a payload; about this many fit if they are spread at random
    low_bits: int

    SMALLEST_USEFUL: ClassVar[int] = 16

    @classmethod
    def fitting(cls, universe: int, size: int) -> Self:
        """Integer arithmetic only, since peers must agree on the result."""
        room = 8 * (size - _header_bytes(size))
        count, low_bits = max((_typical_count(universe, room, bits), bits) for bits in range(40))
        return cls(universe, size, count, low_bits)

    @property
    def header_bytes(self) -> int:
        return _header_bytes(self.size)

    def surplus(self, entries: Tensor) -> int:
        """About how many of these sorted entries must go for the rest to fit. 0 if they fit."""
        bits = int((_gaps(entries) >> self.low_bits).sum()) + len(entries) * (self.low_bits + 2)
        excess = bits - 8 * (self.size - self.header_bytes)
        return max(0, -(-excess // (self.low_bits + 2)), len(entries) - self.count)

    def encode(self, basis: int, entries: Tensor) -> bytes:
        """`entries` are sorted, at distinct positions, and have no surplus."""
        device, width, gaps = entries.device, self.low_bits + 1, _gaps(entries)
        bits = torch.zeros(8 * (self.size - self.header_bytes), dtype=torch.uint8, device=device)
        fields, rests = bits.tensor_split([len(entries) * width])
        values = gaps << 1 | entries & 1
        for bit in range(width):
            fields[bit::width] = values >> bit & 1
        rests[((gaps >> self.low_bits) + 1).cumsum(0) - 1] = 1
        body = (bits.view(-1, 8) << _bit_numbers(device)).sum(1, dtype=torch.uint8)
        return (
            bytes([basis])
            + len(entries).to_bytes(self.header_bytes - 1, "little")
            + body.cpu().numpy().tobytes()
        )

    def declared_count(self, payload: bytes) -> int:
        """0 for a payload of the wrong size or with too many entries."""
        count = int.from_bytes(payload[1 : self.header_bytes], "little")
        return count if len(payload) == self.size and count <= self.count else 0

    def decode(self, payload: bytes, device: torch.device) -> Tensor | None:
        """The sorted entries, or `None` if there are none or the bytes are malformed."""
        if not (count := self.declared_count(payload)):
            return None
        width = self.low_bits + 1
        body = torch.from_numpy(np.frombuffer(payload, np.uint8)[self.header_bytes :].copy()).to(device)
        fields, rests = (body[:, None] >> _bit_numbers(device) & 1).view(-1).tensor_split([count * width])
        marks = rests.nonzero()[:, 0]
        if len(marks) != count:
            return None
        values = (fields.view(count, width).long() << torch.arange(width, device=device)).sum(1)
        high = marks - torch.arange(count, device=device)
        positions = (high << self.low_bits) + ((values >> 1) + 1).cumsum(0) - 1
        return positions << 1 | values & 1 if positions[-1] < self.universe else None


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


def _bit_numbers(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
