"""Parameters of one shape, which a backend takes in one call. A GPU then gets a few large operations."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from .layout import Region


class Segments(NamedTuple):
    """The momentum of a group."""

    regions: list[Region]
    momentum: Tensor  # (segments, SEGMENT), contiguous; it may hold other parameters too
    firsts: list[int]  # each region's first segment in it

    def parts(self) -> list[Tensor]:
        return [self.momentum[first : first + self.regions[0].segments] for first in self.firsts]


def in_groups(
    regions: Iterable[Region], elements: int, kind: Callable[[Region], Hashable]
) -> Iterator[list[Region]]:
    """Slots that are alike in shape and in `kind`: as many as hold that many elements, or else one."""
    alike = defaultdict(list)
    for region in regions:
        alike[region.lines, region.width, region.transposed, region.scale, kind(region)].append(region)
    for same in alike.values():
        step = max(1, elements // same[0].size)
        for first in range(0, len(same), step):
            yield same[first : first + step]
