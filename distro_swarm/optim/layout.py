"""Where each parameter's coefficients lie in one flat index space, and how many fit a payload."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..protocol.errors import UserError
from .coding import Code
from .recipe import Recipe

TILE = 64


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    rows: int
    columns: int
    start: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


class Layout:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe) -> None:
        self.recipe = recipe
        self.slots: list[Slot] = []
        self.parameters = 0
        for name, shape in sorted(shapes.items()):
            if size := math.prod(shape):
                rows = shape[0] if len(shape) > 1 else 1
                self.slots.append(Slot(name, tuple(shape), rows, size // rows, self.parameters))
                self.parameters += size
        self.code = Code.fitting(self.parameters, int(2 * self.parameters // recipe.compression))
        if not self.code.count:
            raise UserError(
                f"{self.parameters:,} parameters are too few to compress {recipe.compression:,.0f} times.",
                "Lower the compression or train a larger model.",
            )
        self.payload_bytes = self.code.size
