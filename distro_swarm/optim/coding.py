"""Elias-Fano coding of sorted positions, each with a sign."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Code:
    universe: int
    count: int
    low_bits: int

    @classmethod
    def fitting(cls, universe: int, budget: int) -> Self:
        count, low_bits = max(((8 * budget - (universe >> bits)) // (bits + 2), bits) for bits in range(40))
        return cls(universe, max(0, min(count, universe)), low_bits)

    @property
    def size(self) -> int:
        return -(-(self.count * (self.low_bits + 2) + (self.universe >> self.low_bits)) // 8)

    def encode(self, positions: NDArray[np.int64], negative: NDArray[np.bool_]) -> bytes:
        bits = np.zeros(8 * self.size, np.uint8)
        width = self.low_bits + 1
        fields = (positions << 1) | negative
        bits[: self.count * width] = ((fields[:, None] >> np.arange(width)) & 1).ravel()
        bits[self.count * width + (positions >> self.low_bits) + np.arange(self.count)] = 1
        return np.packbits(bits, bitorder="little").tobytes()

    def decode(self, payload: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        if len(payload) != self.size:
            return None
        bits = np.unpackbits(np.frombuffer(payload, np.uint8), bitorder="little")
        width = self.low_bits + 1
        marks = np.flatnonzero(bits[self.count * width :])
        if len(marks) != self.count:
            return None
        fields = bits[: self.count * width].reshape(-1, width) @ (1 << np.arange(width))
        positions = ((marks - np.arange(self.count)) << self.low_bits) | (fields >> 1)
        if positions[-1] >= self.universe or (np.diff(positions) <= 0).any():
            return None
        return positions, 1 - 2 * (fields & 1)
