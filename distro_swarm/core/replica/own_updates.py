"""Follows this peer's own updates until each has landed or is lost, and says why if they keep being lost."""

from dataclasses import dataclass

from ...ledger.chain import Obstacle, obstacle
from ...ledger.tree import Switch
from ...net.context import Context
from ...protocol.records import Update
from ...protocol.reports import Landed, Lost, Notice, Published

TWIN_SIGHTINGS = 8  # a few may be this node's own updates, from before it was started
# A full link delays both directions, since requests wait behind data.
_CHECK_LINK = "Check this machine's upload speed and download speed"


@dataclass
class _Own:
    """The counts are in rounds of the neighbours' chains, which go on while this node's lags."""

    update: Update
    payload: bytes
    cut_offs: int  # how often this node had lost all its links when the batch began
    rounds_behind: int  # when the batch began
    rounds_spent: int  # on the batch
    published_in: int
    rounds_unsent: int = 0  # until a neighbour had it
    landed: int | None = None
    was_undone: bool = False


class OwnUpdates:
    def __init__(self, context: Context) -> None:
        self._me, self._ledger = context.identity.key, context.ledger
        self._neighbours, self._report = context.neighbours, context.report
        self._own: dict[bytes, _Own] = {}
        self._lost: list[bytes] = []
        self._stale_in_a_row = self._cut_offs = self._sightings = 0
        self._began = (0, 0, 0)  # cut-offs, own round and the swarm's
        self._signed: dict[bytes, int] = {}  # slots by id, for as long as an update can land
        self._sighted_slot = 0

    def _swarm_round(self) -> int:
        return max([self._ledger.head.round, *(head.round for _, head in self._neighbours.heads())])

    def note_cut_off(self) -> None:
        self._cut_offs += 1

    def begin_batch(self) -> None:
        self._began = self._cut_offs, self._ledger.head.round, self._swarm_round()

    def add(self, update: Update, payload: bytes) -> None:
        (cut_offs, base, began), now = self._began, self._swarm_round()
        self._own[update.id] = _Own(update, payload, cut_offs, began - base, now - began, now)
        oldest = update.slot - 2 * self._ledger.rules.staleness
        self._signed = {id_: slot for id_, slot in self._signed.items() if slot >= oldest}
        self._signed[update.id] = update.slot
        self._report(Published(update.id.hex(), update.slot, update.tokens, update.size))
        self._find_lost()

    def follow(self, switch: Switch) -> None:
        self._look_for_a_twin(switch)
        if not self._own:
            return
        for block in switch.undone:
            # A jump to a checkpoint drops the old chain, but may well descend from it.
            if switch.start.origin is None or block.round > switch.start.round:
                for update in block.updates:
                    if own := self._own.get(update.id):
                        own.landed, own.was_undone = None, True
        for block in switch.added:
            for update in block.updates:
                if own := self._own.get(update.id):
                    own.landed = block.round
                    if any(author != self._me for author, _ in block.claims):  # else it may yet be undone
                        self._stale_in_a_row = 0
                    self._report(Landed(update.id.hex(), block.round))
        self._find_lost()

    def take_lost(self) -> tuple[bytes, ...]:
        lost, self._lost = tuple(self._lost), []
        return lost

    def _look_for_a_twin(self, switch: Switch) -> None:
        """Updates under this node's key that it did not sign, and that go on coming once it has caught up."""
        head = self._ledger.head
        slots = [
            update.slot
            for block in switch.added
            for update in block.updates
            if update.author == self._me and update.id not in self._signed
        ]
        newer_than = max(self._sighted_slot, head.round - self._ledger.rules.staleness)
        if slots and max(slots) > newer_than and self._swarm_round() <= head.round + 2:
            self._sightings, self._sighted_slot = self._sightings + 1, max(slots)
            if self._sightings == TWIN_SIGHTINGS:
                message = (
                    "Another running node has a copy of this one's identity.key, so the two take each "
                    "other's links and only one's work counts. Stop one of them, move its identity.key "
                    "away and start it again. In an invite-only run it then needs its own invitation."
                )
                self._report(Notice("shared_identity", message))

    def _find_lost(self) -> None:
        head, rules = self._ledger.head, self._ledger.rules
        stale = None
        for id_, own in list(self._own.items()):
            if own.landed is not None:
                if own.landed < head.round - rules.staleness:
                    del self._own[id_]
                continue
            if self._ledger.is_unspread(id_):
                own.rounds_unsent = self._swarm_round() - own.published_in
            problem = obstacle(own.update, head, rules)
            if problem is Obstacle.EARLY and own.update.slot > head.round + 2:
                problem = Obstacle.ORPHANED  # its base is above the head
            if problem not in (None, Obstacle.EARLY, Obstacle.HALTED):
                assert problem is not None
                del self._own[id_]
                self._lost = [*self._lost[-rules.staleness :], own.payload]
                self._report(Lost(id_.hex(), problem.value))
                if problem is Obstacle.STALE:
                    stale = own
        if stale:  # all that are lost at once count as one: that may be a pause
            self._stale_in_a_row += 1
            if self._stale_in_a_row == 2 and self._sightings < TWIN_SIGHTINGS:
                self._explain_staleness(stale)

    def _explain_staleness(self, own: _Own) -> None:
        limit = self._ledger.rules.staleness
        spent, behind = own.rounds_spent, own.rounds_behind
        delays = {
            f"one batch takes this machine {spent} rounds. Try a faster --device": spent,
            f"this machine gets each round {behind} rounds late. {_CHECK_LINK}": behind,
            f"they reach the others too late. {_CHECK_LINK}": own.rounds_unsent,
        }
        cause = max(delays, key=delays.__getitem__)
        if own.cut_offs != self._cut_offs:
            cause = (
                "this node keeps losing all its links. Check its connection, and that no other machine "
                "runs with a copy of its identity.key"
            )
        elif own.was_undone:
            cause = f"this node keeps sealing rounds apart from the others. {_CHECK_LINK}"
        elif 2 * sum(delays.values()) < limit:
            cause = "the others leave them out, although a neighbour had them in time. Tell the run's host"
        message = f"Your updates are not counting: the run takes none older than {limit} rounds, and {cause}."
        self._report(Notice("too_slow", message))
