"""Which of the neighbours that offer to be a hub this node relies on, for as long as they deliver."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...protocol.codec import digest

MOST_GOODWILL = 16  # updates delivered; a miss costs two
FIRST_GOODWILL = 3
NEARLY_AS_FAST = 0.5
MOST_RESTS = 6
REMEMBERED = 256


@dataclass
class _Record:
    goodwill: int = FIRST_GOODWILL
    rests: int = 0
    rests_until: float = -float("inf")


class Hubs:
    """A resting hub is an ordinary neighbour: nobody waits for it. Each rest is twice as long as the last."""

    def __init__(self, me: bytes, speed_of: Callable[[bytes], float | None], rest_seconds: float) -> None:
        self._me, self._speed_of, self._rest_seconds = me, speed_of, rest_seconds
        self.linked: dict[bytes, _Record] = {}
        self._gone: dict[bytes, _Record] = {}  # so that linking again wipes no record

    def offer(self, peer: bytes) -> None:
        self.linked.setdefault(peer, self._gone.pop(peer, _Record()))

    def link_down(self, peer: bytes) -> None:
        if record := self.linked.pop(peer, None):
            self._gone[peer] = record
            if len(self._gone) > REMEMBERED:
                del self._gone[next(iter(self._gone))]

    def working(self, now: float) -> list[bytes]:
        return [peer for peer, record in self.linked.items() if record.rests_until <= now]

    def for_upload(self, now: float) -> bytes | None:
        """Among the fastest, each node draws its own, which spreads a swarm over them."""
        speeds = {peer: self._speed_of(peer) for peer in self.working(now)}
        least = NEARLY_AS_FAST * max(filter(None, speeds.values()), default=0)
        fast = [peer for peer, speed in speeds.items() if (speed or 0) >= least]
        return min(fast, key=lambda peer: digest(self._me + peer), default=None)

    def delivered(self, peers: Iterable[bytes]) -> None:
        for record in filter(None, map(self.linked.get, peers)):
            record.goodwill = min(record.goodwill + 1, MOST_GOODWILL)
            if record.goodwill == MOST_GOODWILL:
                record.rests = 0

    def missed(self, now: float) -> None:
        for record in map(self.linked.__getitem__, self.working(now)):
            record.goodwill -= 2
            if record.goodwill < 0:
                record.rests_until = now + self._rest_seconds * 2**record.rests
                record.goodwill, record.rests = FIRST_GOODWILL, min(record.rests + 1, MOST_RESTS)
