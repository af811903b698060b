"""How a run is going, in a few words."""

import time
from collections import deque

from ..protocol.reports import RoundDone
from .units import duration

PACE_ROUNDS = 20


def describe_loss(done: RoundDone) -> str:
    return f"loss {done.loss:.4f}" if done.loss else "loss not told"


class Pace:
    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque(maxlen=PACE_ROUNDS)

    def note(self, done: RoundDone) -> None:
        self._seen.append((time.monotonic(), done.round))

    def describe(self, done: RoundDone) -> list[str]:
        """The rate, the epochs and the time left, as far as they are known."""
        words = [f"rate {done.rate:.2g}"] if done.rate is not None else []
        words += [f"epoch {done.epochs:.2f}"] if done.epochs is not None else []
        (first_at, first), (last_at, last) = self._seen[0], self._seen[-1]
        if first + 1 < last < done.rounds:
            words.append(f"{duration((last_at - first_at) / (last - first) * (done.rounds - last))} left")
        return words
