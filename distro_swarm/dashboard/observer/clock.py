"""Times rounds by when they arrive, which tells how long they took only while the node keeps up."""

from statistics import median_low

from ...core.view import View

LIVE_ROUNDS = 3  # a node that is further behind than this is catching up
SETTLE_SECONDS = 1.0  # what waited in a node's sockets can make it look level before it is
BURST_SHARE = 0.25


def rounds_behind(view: View) -> int:
    rounds = [link.head.round for link in view.neighbours.values() if link.head]
    return median_low(rounds) - view.head.round if rounds else 0


class RoundClock:
    """After an interruption the node must draw level with its neighbours. The round that brings it level
    came late, so the one after that starts the clock."""

    def __init__(self) -> None:
        self._links: set[tuple[bytes, float]] = set()
        self._level_at: float | None = None
        self._arrived_at: float | None = None
        self._burst = range(0)  # the latest rounds that arrived together
        self._burst_seconds = 0.0

    def interrupt(self) -> None:
        self._level_at, self._arrived_at, self._burst = None, None, range(0)

    def check_links(self, view: View) -> None:
        """If no link has lasted, the node may have missed rounds."""
        links = {(key, link.since) for key, link in view.neighbours.items()}
        if links != self._links and links.isdisjoint(self._links):
            self.interrupt()
        self._links = links

    def time(self, view: View, rounds: range, now: float) -> dict[int, float]:
        """The seconds of these new rounds, and of earlier ones that they correct."""
        self.check_links(view)
        outage_seconds = 2 * view.rules.patience_seconds
        if self._arrived_at is not None and now - self._arrived_at > outage_seconds:
            self.interrupt()
        if self._arrived_at is None:
            if rounds_behind(view) > 0:
                self._level_at = None
            elif self._level_at is None:
                self._level_at = now
            elif now - self._level_at >= SETTLE_SECONDS:
                self._arrived_at = now
            return {}
        seconds, self._arrived_at = now - self._arrived_at, now
        # A hiccup of the network delays some rounds and then delivers them at once, so they share the wait.
        is_quick = seconds * len(self._burst) < BURST_SHARE * self._burst_seconds * len(rounds)
        if self._burst and self._burst.stop == rounds.start and is_quick:
            rounds, seconds = range(self._burst.start, rounds.stop), self._burst_seconds + seconds
        self._burst, self._burst_seconds = rounds, seconds
        return dict.fromkeys(rounds, seconds / len(rounds))
