"""Which of the neighbours that offer to be a hub this node relies on, for as long as they deliver."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...protocol.codec import digest

MOST_SCORE = 16  # updates delivered; a miss costs two
FIRST_SCORE = 3
NEARLY_AS_FAST = 0.5
MOST_BACK_OFFS = 6
REMEMBERED = 256


@dataclass
class _Record:
    score: int = FIRST_SCORE
    back_offs: int = 0
    ignored_until: float = -float("inf")


class Hubs:
    """A hub that misses too many updates is an ordinary neighbour for a while, twice as long each time."""

    def __init__(self, me: bytes, speed_of: Callable[[bytes], float | None], back_off: float) -> None:
        self._me, self._speed_of, self._back_off = me, speed_of, back_off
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
        return [peer for peer, record in self.linked.items() if record.ignored_until <= now]

    def for_upload(self, now: float) -> bytes | None:
        """Among the fastest, each node draws its own, which spreads a swarm over them."""
        speeds = {peer: self._speed_of(peer) for peer in self.working(now)}
        least = NEARLY_AS_FAST * max(filter(None, speeds.values()), default=0)
        fast = [peer for peer, speed in speeds.items() if (speed or 0) >= least]
        return min(fast, key=lambda peer: digest(self._me + peer), default=None)

    def delivered(self, peers: Iterable[bytes]) -> None:
        for record in filter(None, map(self.linked.get, peers)):
            record.score = min(record.score + 1, MOST_SCORE)
            if record.score == MOST_SCORE:
                record.back_offs = 0

    def missed(self, now: float) -> None:
        for record in map(self.linked.__getitem__, self.working(now)):
            record.score -= 2
            if record.score < 0:
                record.ignored_until = now + self._back_off * 2**record.back_offs
                record.score, record.back_offs = FIRST_SCORE, min(record.back_offs + 1, MOST_BACK_OFFS)
