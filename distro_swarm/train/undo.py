"""Takes back recent rounds. It copies the weights only now and then, and replays from the copy."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..optim import Contribution
from .replica import Replica

# A copy from a GPU is slow and a replay there is quick. On the host, both take about as long.
MOST_ROUNDS_ON_GPU, MOST_ROUNDS_ON_HOST = 32, 4
PAYLOAD_SHARE = 1 / 3  # of a copy's size, that the payloads since it may take


class _Round(NamedTuple):
    number: int
    contributions: Sequence[Contribution]
    run_length: int


class _Span(NamedTuple):
    weights: object
    rounds: list[_Round]  # applied since


class Undo:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._spans: deque[_Span] = deque()

    def clear(self) -> None:
        self._spans.clear()

    def apply(self, number: int, contributions: Sequence[Contribution], run_length: int, depth: int) -> None:
        """Afterwards `depth` rounds can be taken back, if the earlier calls allowed it too."""
        round_, spans = _Round(number, contributions, run_length), self._spans
        if depth:
            if not spans or self._is_full(spans[-1]):
                spare = self._forget_beyond(depth - 1)
                spans.append(_Span(self._replica.snapshot(spare), []))
            spans[-1].rounds.append(round_)
        self._forget_beyond(depth)
        self._apply(round_)

    def rewind(self, count: int) -> None:
        while count > len(self._spans[-1].rounds):
            count -= len(self._spans.pop().rounds)
        weights, rounds = self._spans[-1]
        del rounds[len(rounds) - count :]
        self._replica.restore(weights)
        for round_ in rounds:
            self._apply(round_)

    def _apply(self, round_: _Round) -> None:
        self._replica.rounds = round_.run_length
        self._replica.apply(round_.number, round_.contributions)

    def _is_full(self, span: _Span) -> bool:
        replica = self._replica
        payloads = sum(len(round_.contributions) for round_ in span.rounds) * replica.layout.payload_bytes
        most = MOST_ROUNDS_ON_HOST if replica.weights_device.type == "cpu" else MOST_ROUNDS_ON_GPU
        return len(span.rounds) >= most or payloads >= PAYLOAD_SHARE * 4 * replica.layout.parameters

    def _forget_beyond(self, depth: int) -> object:
        """Returns a copy that is no longer needed, if there is one, so that its memory can be used again."""
        spare = None
        while (
            self._spans
            and sum(len(span.rounds) for span in self._spans) - len(self._spans[0].rounds) >= depth
        ):
            spare = self._spans.popleft().weights
        return spare
