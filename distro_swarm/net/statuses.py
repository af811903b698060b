"""The latest status of each node nearby. Statuses are not flooded: a node tells its neighbours, and one that
shows a dashboard also asks them for theirs."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..protocol.errors import FormatError
from ..protocol.limits import MAX_CONTACTS, MAX_STATUSES_PER_MESSAGE
from ..protocol.manifest import Rules
from ..protocol.messages import GetStatuses, Statuses
from ..protocol.status import Status
from .context import Context

LEAST_STATUS_SECONDS = 3.0
ASKED_AT_ONCE = 4


def heartbeat_seconds(rules: Rules) -> float:
    return min(max(rules.patience_seconds / 3, 1.0), 10.0)


def status_seconds(rules: Rules) -> float:
    return max(LEAST_STATUS_SECONDS, rules.round_seconds / 4)


@dataclass(frozen=True)
class Sighting:
    status: Status
    at: float  # when it first arrived, by this node's monotonic clock


class StatusBook:
    def __init__(self, context: Context) -> None:
        self._manifest, self._me = context.manifest, context.identity.key
        self._neighbours, self._random = context.neighbours, context.random
        self.latest: dict[bytes, Sighting] = {}  # this node's too; the longest silent first

    def note(self, status: Status, now: float) -> None:
        self.latest.pop(status.author, None)
        self.latest[status.author] = Sighting(status, now)
        if len(self.latest) > MAX_CONTACTS:
            del self.latest[next(iter(self.latest))]

    def share(self, own: Status, now: float, *, asks_others: bool) -> None:
        self.note(own, now)
        self._neighbours.broadcast(Statuses((own,)))
        for peer in self._some_neighbours(ASKED_AT_ONCE if asks_others else 0):
            self._neighbours.send(peer, GetStatuses())

    def _some_neighbours(self, count: int) -> list[bytes]:
        peers = list(self._neighbours.by_key)
        return self._random.sample(peers, min(len(peers), count))

    def learn(self, statuses: Iterable[Status], sender: bytes, now: float) -> None:
        for status in statuses:
            held = self.latest.get(status.author)
            is_newer = held is None or held.status.sequence < status.sequence or status.author == sender
            if is_newer and status.author != self._me:
                if status.run != self._manifest.id or not status.is_authentic:
                    raise FormatError("it sent a status that is forged, or from another run")
                self._manifest.check_release(status)
                self.note(status, now)

    def nearby(self) -> Statuses:
        """This node's first."""
        keys = [self._me, *self._some_neighbours(MAX_STATUSES_PER_MESSAGE - 1)]
        return Statuses(tuple(self.latest[key].status for key in keys if key in self.latest))
