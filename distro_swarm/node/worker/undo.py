"""Takes back recent rounds. It copies the weights only now and then, and replays from the copy."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...core.jobs import Apply
from ...optim.contribution import Contribution
from ...protocol.standing import Standing


class Undoable(Protocol):
    rounds: int  # the run's length
    standing: Standing

    def apply(self, round: int, contributions: Sequence[Contribution]) -> None: ...

    def snapshot(self, spare: object = None) -> object: ...

    def restore(self, snapshot: object) -> None: ...

    def is_snapshot_due(self, rounds: int, payload_bytes: int) -> bool:
        """Given how many there have been since the last one."""


class _Span(NamedTuple):
    weights: object
    rounds: list[Apply]  # since that copy


class Undo:
    def __init__(self, model: Undoable) -> None:
        self._model = model
        self._spans: deque[_Span] = deque()

    def clear(self) -> None:
        self._spans.clear()

    def apply(self, job: Apply) -> None:
        """Afterwards `undo_depth` rounds can be taken back, if the earlier jobs allowed it too."""
        if job.undo_depth:
            if not self._spans or self._is_copy_due(self._spans[-1].rounds, job.undo_depth):
                spare = self._forget_beyond(job.undo_depth - 1)
                self._spans.append(_Span(self._model.snapshot(spare), []))
            self._spans[-1].rounds.append(job)
        self._forget_beyond(job.undo_depth)
        self._apply(job)

    def _is_copy_due(self, since: list[Apply], depth: int) -> bool:
        """Never so soon that it would be the third."""
        size = sum(len(share.payload) for one in since for share in one.shares)
        return len(since) >= depth - 1 and self._model.is_snapshot_due(len(since), size)

    def rewind(self, count: int) -> None:
        while count > len(self._spans[-1].rounds):
            count -= len(self._spans.pop().rounds)
        weights, rounds = self._spans[-1]
        del rounds[len(rounds) - count :]
        self._model.restore(weights)
        for job in rounds:
            self._apply(job)

    def _apply(self, job: Apply) -> None:
        self._model.rounds, self._model.standing = job.rounds, job.standing
        self._model.apply(job.round, list(job.shares))

    def _forget_beyond(self, depth: int) -> object:
        """Returns a copy that is no longer needed, if there is one, so that its memory can be used again."""
        spare = None
        while self._spans and sum(len(span.rounds) for span in list(self._spans)[1:]) >= depth:
            spare = self._spans.popleft().weights
        return spare
