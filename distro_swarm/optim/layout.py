"""Where each parameter's coefficients lie in one flat index space, and how many fit a payload."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..protocol.errors import UserError
from ..protocol.limits import PIECE_BYTES
from ..protocol.payload_sizes import payload_sizes
from .basis import SEGMENT
from .coding import Code
from .recipe import Recipe

REFERENCE_WIDTH = 128  # wider matrices take smaller steps, so that one learning rate suits every model
HEADER_SHARE = 128  # a large update leaves this part of its ratio to its record and its messages
DENSEST = 16  # one bit per parameter: with more, picking the largest coefficients means nothing


@dataclass(frozen=True)
class Region:
    """A parameter seen as a tall matrix, read line by line and padded with zeros to whole segments.

    A line is then a neuron or a token, and a segment seldom mixes two of them.
    """

    name: str
    shape: tuple[int, ...]
    lines: int
    width: int
    transposed: bool
    start: int
    scale: float = 1.0  # of the rate, like its group's
    decay: float | None = None  # if its group has its own

    @property
    def size(self) -> int:
        return self.lines * self.width

    @property
    def end(self) -> int:
        return self.start + -(-self.size // SEGMENT) * SEGMENT

    @property
    def segments(self) -> int:
        return (self.end - self.start) // SEGMENT

    @property
    def is_matrix(self) -> bool:
        return self.width > 1

    @property
    def gain(self) -> float:
        """This parameter's multiple of the step size. IEEE 754 fixes the result of `/` and `sqrt`."""
        return self.scale * math.sqrt(REFERENCE_WIDTH / max(self.width, REFERENCE_WIDTH))

    def parts(self, elements: int) -> list["Region"]:
        """Regions of about that size that follow each other in memory. A transposed one cannot be cut."""
        step = max(1, elements // (SEGMENT * self.width)) * SEGMENT
        if self.transposed or step >= self.lines:
            return [self]
        cuts = [(first, min(step, self.lines - first)) for first in range(0, self.lines, step)]
        return [
            replace(self, shape=(lines, self.width), lines=lines, start=self.start + first * self.width)
            for first, lines in cuts
        ]

    def check(self, tensor: Tensor) -> None:
        if tensor.shape != self.shape:
            raise ValueError(f"{self.name} has shape {tuple(tensor.shape)}, and the layout says {self.shape}")

    def tall(self, tensor: Tensor) -> Tensor:
        """(lines, width). A view if the tensor is contiguous."""
        self.check(tensor)
        rows = self.width if self.transposed else self.lines
        matrix = tensor if tensor.ndim == 2 and len(tensor) == rows else tensor.reshape(rows, -1)
        return matrix.T if self.transposed else matrix


class Layout:
    """Depends on the names and shapes alone, not on their order.

    A model too small for the recipe's compression is refused, unless `stretch` lets its payloads grow.
    If it `shrinks`, smaller payloads are valid too.
    """

    shrinks = False  # in release 0.1's pickles

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        recipe: Recipe,
        *,
        stretch: bool = False,
        shrinks: bool = False,
    ) -> None:
        self.recipe, self.shrinks = recipe, shrinks
        self.regions: list[Region] = []
        self.positions = 0  # parameters and padding
        own = {name: (group.scale, group.weight_decay) for group in recipe.groups for name in group.names}
        for name, shape in sorted(shapes.items()):
            if size := math.prod(shape):
                rows = shape[0] if shape else 1
                short, long = sorted((rows, size // rows))
                self.regions.append(
                    Region(
                        name, tuple(shape), long, short, 1 < rows < long, self.positions, *own.get(name, ())
                    )
                )
                self.positions = self.regions[-1].end
        self.parameters = sum(region.size for region in self.regions)
        if not self.parameters:
            raise UserError("The model has no parameters to train.", "Unfreeze at least one.")
        budget = int(2 * self.parameters // max(recipe.compression, DENSEST))
        if budget > PIECE_BYTES:
            budget -= budget // HEADER_SHARE
        self.code = Code.fitting(self.positions, max(budget, Code.SMALLEST_USEFUL) if stretch else budget)
        if not self.code.count:
            raise UserError(
                f"{self.parameters:,} parameters are too few to compress {recipe.compression:,.0f} times.",
                "Lower the compression or train a larger model.",
            )
        self.payload_bytes = self.code.size

    def code_of(self, size: int | None) -> Code:
        """For a payload of that size. If the size is not valid, the code refuses the payload."""
        is_smaller = size and self.shrinks and size in payload_sizes(self.payload_bytes)
        return Code.fitting(self.positions, size) if is_smaller else self.code

    def entries_of(self, payload: bytes) -> Tensor | None:
        """Sorted and on the host, or `None` if there are none or the payload is malformed."""
        return self.code_of(len(payload)).decode(payload, torch.device("cpu"))

    @property
    def slots(self) -> list[Region]:
        """The name that version 0.1 gave to `regions`."""
        return self.regions

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"regions" if name == "slots" else name: value for name, value in state.items()})


Slot = Region  # version 0.1's name, which its pickles hold
