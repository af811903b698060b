"""The updates that a node holds, payload and all, and how long it has held each."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable

from ..protocol.manifest import Rules
from ..protocol.records import Update
from .chain import Block, Obstacle, counted_tokens, obstacle
from .changes import in_force
from .tree import Switch

_HOPELESS = (Obstacle.REPEAT, Obstacle.ORPHANED, Obstacle.STALE, Obstacle.MISPLACED)


class Pool:
    def __init__(self, rules: Rules, head: Block) -> None:
        self._rules = rules
        self._head = head
        self.updates: dict[bytes, Update] = {}
        self.since: dict[bytes, float] = {}
        self.pending: dict[bytes, Update] = {}  # not in the head chain
        self.pending_bytes = 0  # of their payloads
        self.rivals: Counter[tuple[bytes, int]] = Counter()  # how many are held for each claim
        self.includable: dict[tuple[bytes, int], Update] = {}  # by claim: fit for the next seal
        # For the next two rounds: when each author's update arrived, earliest first.
        self.arrivals: dict[int, dict[bytes, float]] = defaultdict(dict)
        self.batch_since = math.inf  # when those that are includable reached the run's `batch_tokens`
        self._tokens = 0

    def add(self, update: Update, now: float) -> None:
        if update.id not in self.updates:
            self.updates[update.id] = self.pending[update.id] = update
            self.pending_bytes += update.size
            self.since[update.id] = now
            self.rivals[update.claim] += 1
            self._place(update)

    def _place(self, update: Update) -> None:
        problem = obstacle(update, self._head, self._rules)
        if problem is None:
            rival = self.includable.get(update.claim)
            if rival is None or update.id < rival.id:  # an equivocator gets the same choice everywhere
                self.includable[update.claim] = update
            current = in_force(self._head.standing, self._rules)
            self._tokens += 0 if rival else counted_tokens(update, current)
            if 0 < current.batch_tokens <= self._tokens:
                self.batch_since = min(self.batch_since, self.since[update.id])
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
        self._head, self._tokens, self.batch_since = head, 0, math.inf
        self._count()
        self.includable.clear()
        self.arrivals.clear()
        for update in sorted(self.pending.values(), key=lambda update: self.since[update.id]):
            self._place(update)

    def forget(self, ids: Iterable[bytes]) -> None:
        for id_ in ids:
            if self.updates.pop(id_, None):
                del self.since[id_]
                self.pending.pop(id_, None)
        self._count()

    def _count(self) -> None:
        self.rivals = Counter(update.claim for update in self.updates.values())
        self.pending_bytes = sum(update.size for update in self.pending.values())

    def prune(self, last_slot: int, pinned: Container[bytes], *, is_short: bool) -> list[bytes]:
        """Forgets what is too old, or after `last_slot`, to matter. Returns their ids.

        When the disk is short, so goes what could land only after a reorganisation.
        """
        oldest = self._head.round - self._rules.staleness
        dropped = [
            id_
            for id_, update in self.updates.items()
            if id_ not in pinned
            and (not oldest <= update.slot <= last_slot or (is_short and self._is_hopeless(update)))
        ]
        if dropped:
            self.forget(dropped)
        return dropped

    def _is_hopeless(self, update: Update) -> bool:
        return update.id in self.pending and obstacle(update, self._head, self._rules) in _HOPELESS
