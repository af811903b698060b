"""Parameters of one shape, which a backend takes in one call. A GPU then gets a few large operations."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from .layout import Slot


class Runs(NamedTuple):
    """The momentum of a group."""

    slots: list[Slot]
    momentum: Tensor  # (runs, RUN), contiguous; it may hold other parameters too
    firsts: list[int]  # each slot's first run in it

    def parts(self) -> list[Tensor]:
        return [self.momentum[first : first + self.slots[0].runs] for first in self.firsts]


def in_groups(slots: Iterable[Slot], elements: int, kind: Callable[[Slot], Hashable]) -> Iterator[list[Slot]]:
    """Slots that are alike in shape and in `kind`: as many as hold that many elements, or else one."""
    alike = defaultdict(list)
    for slot in slots:
        alike[slot.lines, slot.width, slot.transposed, kind(slot)].append(slot)
    for same in alike.values():
        step = max(1, elements // same[0].size)
        for first in range(0, len(same), step):
            yield same[first : first + step]
