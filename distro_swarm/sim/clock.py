"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._due, (max(time, self.now), next(self._order), action, arguments))

    def after(self, seconds: float, action: Callable[..., None], *arguments: object) -> None:
        self.at(self.now + seconds, action, *arguments)

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        self.now = time
