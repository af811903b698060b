"""Follows this peer's own updates until each has landed or is lost."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ledger.chain import Obstacle, obstacle
from ..ledger.ledger import Ledger
from ..ledger.tree import Switch
from ..protocol.records import Update
from ..protocol.reports import Landed, Lost, Notice, Published, Report


@dataclass
class _Own:
    update: Update
    payload: bytes
    rounds_spent: int  # how far the chain moved while it was computed
    landed: int | None = None


class OwnWork:
    def __init__(self, ledger: Ledger, report: Callable[[Report], None]) -> None:
        self._ledger, self._report = ledger, report
        self._own: dict[bytes, _Own] = {}
        self._lost: list[bytes] = []
        self._stale_in_a_row = 0

    def add(self, update: Update, payload: bytes, base_round: int) -> None:
        self._own[update.id] = _Own(update, payload, self._ledger.head.round - base_round)
        self._report(Published(update.id.hex(), update.slot, update.tokens, update.size))
        self._find_lost()

    def follow(self, switch: Switch) -> None:
        if not self._own:
            return
        for block in switch.undone:
            # A jump to a checkpoint drops the old chain, but may well descend from it.
            if switch.start.origin is None or block.round > switch.start.round:
                for update in block.updates:
                    if own := self._own.get(update.id):
                        own.landed = None
        for block in switch.added:
            for update in block.updates:
                if own := self._own.get(update.id):
                    own.landed, self._stale_in_a_row = block.round, 0
                    self._report(Landed(update.id.hex(), block.round))
        self._find_lost()

    def take_lost(self) -> tuple[bytes, ...]:
        lost, self._lost = tuple(self._lost), []
        return lost

    def _find_lost(self) -> None:
        head, rules = self._ledger.head, self._ledger.rules
        for id_, own in list(self._own.items()):
            if own.landed is not None:
                if own.landed < head.round - rules.staleness:
                    del self._own[id_]
                continue
            problem = obstacle(own.update, head, rules)
            if problem is Obstacle.EARLY and own.update.slot > head.round + 2:
                problem = Obstacle.ORPHANED  # its base is above the head
            if problem not in (None, Obstacle.EARLY, Obstacle.HALTED):
                assert problem is not None
                del self._own[id_]
                self._lost = [*self._lost[-rules.staleness :], own.payload]
                self._report(Lost(id_.hex(), problem.value))
                if problem is Obstacle.STALE:
                    self._explain_slowness(own)

    def _explain_slowness(self, own: _Own) -> None:
        self._stale_in_a_row += 1
        if self._stale_in_a_row != 2:  # once may be a pause
            return
        limit = self._ledger.rules.staleness
        if 2 * own.rounds_spent >= limit:
            cause = f"one batch takes this machine {own.rounds_spent} rounds. Try a faster --device"
        else:
            cause = "they reach the others too late. Check this machine's upload speed"
        message = f"Your updates are not counting: the run takes none older than {limit} rounds, and {cause}."
        self._report(Notice("too_slow", message))
