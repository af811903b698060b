"""The updates that a node holds, payload and all, and how long it has held each."""

from collections import Counter, defaultdict
from collections.abc import Container

from ..protocol.manifest import Rules
from ..protocol.records import Update
from .chain import Block, Obstacle, obstacle
from .tree import Switch


class Pool:
    def __init__(self, rules: Rules, head: Block) -> None:
        self._rules = rules
        self._head = head
        self.updates: dict[bytes, Update] = {}
        self.since: dict[bytes, float] = {}
        self.pending: dict[bytes, Update] = {}  # not in the head chain
        self.rivals: Counter[tuple[bytes, int]] = Counter()  # how many are held for each claim
        self.includable: dict[tuple[bytes, int], Update] = {}  # by claim: fit for the next seal
        # For the next two rounds: when each author's update arrived, earliest first.
        self.arrivals: dict[int, dict[bytes, float]] = defaultdict(dict)

    def add(self, update: Update, now: float) -> None:
        if update.id not in self.updates:
            self.updates[update.id] = self.pending[update.id] = update
            self.since[update.id] = now
            self.rivals[update.claim] += 1
            self._place(update)

    def _place(self, update: Update) -> None:
        problem = obstacle(update, self._head, self._rules)
        if problem is None:
            rival = self.includable.get(update.claim)
            if rival is None or update.id < rival.id:  # an equivocator gets the same choice everywhere
                self.includable[update.claim] = update
        if problem in (None, Obstacle.EARLY) and 0 < update.slot - self._head.round <= 2:
            self.arrivals[update.slot].setdefault(update.author, self.since[update.id])

    def follow(self, switch: Switch, head: Block, now: float) -> None:
        for block in switch.undone:
            for update in block.updates:
                self.updates[update.id] = self.pending[update.id] = update
                self.since.setdefault(update.id, now)
        for block in switch.added:
            for update in block.updates:
                self.pending.pop(update.id, None)
        self._head = head
        self.includable.clear()
        self.arrivals.clear()
        for update in sorted(self.pending.values(), key=lambda update: self.since[update.id]):
            self._place(update)

    def prune(self, last_slot: int, pinned: Container[bytes]) -> list[bytes]:
        """Forgets what is too old, or after `last_slot`, to matter. Returns their ids."""
        oldest = self._head.round - self._rules.staleness
        dropped = []
        for id_, update in list(self.updates.items()):
            if not oldest <= update.slot <= last_slot and id_ not in pinned:
                del self.updates[id_], self.since[id_]
                self.pending.pop(id_, None)
                dropped.append(id_)
        self.rivals = Counter(update.claim for update in self.updates.values())
        return dropped
