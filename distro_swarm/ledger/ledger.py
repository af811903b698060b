"""One node's view of the agreement: when to adopt a chain, when to seal, and when the run is over."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median

from ..protocol.codec import digest
from ..protocol.identity import Identity
from ..protocol.limits import MAX_UPDATES_PER_SEAL
from ..protocol.manifest import Manifest
from ..protocol.records import Checkpoint, Seal, Update
from ..protocol.standing import Order
from .chain import Block, block_at, extend, obstacle, one_for_each_invitation
from .changes import in_force
from .pool import Pool
from .standing import goes_on, is_welcome, last_round
from .tree import Switch, Tree
from .votes import Votes

UNFINAL_ROUNDS = 2  # anchors keep the batches in progress valid when so many are replaced


def _builders(blocks: Sequence[Block]) -> set[bytes]:
    """The authors of their updates that were computed on one of them."""
    ids = {block.id for block in blocks}
    return {update.author for block in blocks for update in block.updates if update.base in ids}


@dataclass(frozen=True)
class Refusal:
    """A better chain that this node will not take: it leaves out these updates, or else is not full."""

    tip: Block
    omitted: list[Update]


class Ledger:
    """Feed it what arrives, then call `decide`; call it again by `seal_time`. Times are monotonic."""

    def __init__(self, manifest: Manifest, identity: Identity, chain: Iterable[Block], now: float) -> None:
        self.rules = manifest.rules  # as founded; a block's own standing says what had changed by then
        self._run = manifest.id
        self._has_final_seals = manifest.can_change and bool(self.rules.faults or self.rules.by_work)
        self._identity = identity
        self.tree = Tree(self.rules, chain)
        self.current = in_force(self.head.standing, self.rules)  # at the head
        self.pool = Pool(self.rules, self.head)
        for block in self.head.ancestry(self.rules.staleness):
            for update in block.updates:
                self.pool.updates[update.id], self.pool.since[update.id] = update, now
        self._best_weight = self.head.totals.weight
        self._gained_at = self._grew_at = self.head_since = now
        self._contenders: list[Block] = []  # those that beat the head
        self._refused: set[Block] = set()
        self._unspread: set[bytes] = set()  # own updates that no neighbour has yet
        self._expected = self._regulars()
        self._last_turn = 0, 0, 0  # for which slot, and how many authors
        self._last_wait: tuple[tuple[int, int], float] | None = None  # with how many arrivals at this head
        self._round_lengths: deque[float] = deque(maxlen=5)  # in seconds, lately

    @property
    def head(self) -> Block:
        return self.tree.chain[-1]

    @property
    def votes(self) -> Votes:
        return Votes(self.head.standing, self.rules)

    @property
    def has_unspread(self) -> bool:
        return bool(self._unspread)

    @property
    def undelivered(self) -> int:
        """How many other regulars have yet to deliver for the next round."""
        return len(
            self._expected - self.pool.arrivals.get(self.head.round + 1, {}).keys() - {self._identity.key}
        )

    def is_unspread(self, update: bytes) -> bool:
        return update in self._unspread

    def count_unspread(self, since: float) -> int:
        return sum(self.pool.since[id_] >= since for id_ in self._unspread)

    def hold(self, update: Update, now: float) -> None:
        if update.author == self._identity.key and update.id not in self.pool.updates:
            self._unspread.add(update.id)
        self.pool.add(update, now)

    def note_spread(self, update: bytes, now: float) -> None:
        """A neighbour has this update. Until then, nobody can be blamed for leaving one's own out."""
        if update in self._unspread:
            self._unspread.remove(update)
            self.pool.since[update] = now

    def add_seal(self, seal: Seal, seen: float, now: float) -> Block:
        """Its parent must be known and its updates held. Raises `FormatError` if it is invalid."""
        updates = [self.pool.updates[id_] for id_ in seal.updates]
        return self._add(extend(self.tree.blocks[seal.parent], seal, updates, self.rules), seen, now)

    def add_checkpoint(self, checkpoint: Checkpoint, now: float) -> Block:
        return self._add(block_at(checkpoint), now, now)

    def _add(self, new: Block, seen: float, now: float) -> Block:
        block = self.tree.add(new, seen)
        if block.totals.weight > self._best_weight and not self._undoes_final(block, now):
            self._best_weight, self._gained_at = block.totals.weight, now
        if block is new and block.rank > self.head.rank:
            if block.parent in self._contenders and self._undoes_final(block, now):
                self._contenders.remove(block.parent)  # it would be judged again after every event
            self._contenders.append(block)
        return block

    def _undoes_final(self, tip: Block, now: float) -> bool:
        """Whether only the faulty have trained on its branch, while others have on the one it would undo.

        A stranded node still takes a branch that is about as long, so that all end the run on one chain.
        """
        if not self._has_final_seals:
            return False
        start, rival = self.tree.path_to(tip)
        if start in self.tree.branches or (depth := self.head.round - start.round) <= UNFINAL_ROUNDS:
            return False
        if self.is_stranded(now) and max(depth, len(rival)) <= self.rules.staleness:
            return False
        votes = Votes(start.standing, self.rules)
        return votes.of(_builders(rival)) <= votes.faults < votes.of(_builders(self.tree.above(start)))

    def is_hopeless(self, tip: Block, now: float) -> bool:
        """Whether a branch has gone on so long with only the faulty on it that it is not worth fetching."""
        if tip not in self.tree.branches or self.is_stranded(now):
            return False
        return self._undoes_final(tip, now) and len(self.tree.path_to(tip)[1]) > self.rules.staleness

    def is_stranded(self, now: float) -> bool:
        return now - self._gained_at >= self.current.patience_seconds

    def is_finished(self, now: float) -> bool:
        return (
            self.head.is_last(self.rules)
            and now - self.head_since >= self.current.patience_seconds
            and all(self._undoes_final(tip, now) for tip in self._contenders)
        )

    def decide(self, now: float, *, may_seal: bool) -> list[Switch | Refusal]:
        """Adopts the best acceptable chain, or else seals if it is time. Call again after a `Switch`."""
        decisions: list[Switch | Refusal] = []
        for tip in sorted(self._contenders, key=lambda block: block.rank, reverse=True):
            if self._undoes_final(tip, now):
                continue
            if self.is_stranded(now):
                return [*decisions, self._switch(tip, "stranded", now)]
            if tip in self._refused:
                continue
            # Its sealers may have finished and left, so a rival for the last round would reach nobody.
            judged = [tip, tip.parent] if tip.parent and tip.is_last(self.rules) else [tip]
            is_full = any(block.is_full(self.rules) for block in judged)
            omitted = self._omitted_by(tip) if is_full else []
            if is_full and not omitted:
                return [*decisions, self._switch(tip, "better chain", now)]
            self._refused.add(tip)
            decisions.append(Refusal(tip, omitted))
        if may_seal and now >= self.seal_time(now):
            decisions.append(self._switch(self._seal(now), "sealed here", now))
        return decisions

    def _omitted_by(self, tip: Block) -> list[Update]:
        if tip.origin is not None or tip.parent is None or len(tip.updates) == MAX_UPDATES_PER_SEAL:
            return []
        # Judged at the moment the seal was first seen, so that a slow download cannot turn against it.
        held_before = self.tree.branches[tip] - 2 * self.current.grace_seconds
        start, _ = self.tree.path_to(tip)
        undone = [update for block in self.tree.above(start) for update in block.updates]
        return [
            update
            for update in (*self.pool.pending.values(), *undone)
            if update.claim not in tip.claims
            and update.id not in self._unspread
            and self.pool.since.get(update.id, math.inf) < held_before
            and obstacle(update, tip.parent, self.rules) is None
            and is_welcome(tip.standing, update, self.rules)
        ]

    def _switch(self, tip: Block, reason: str, now: float) -> Switch:
        switch = self.tree.switch(tip, reason, now)
        self.current = in_force(tip.standing, self.rules)
        if tip.totals.weight > self._best_weight:
            self._best_weight, self._gained_at = tip.totals.weight, now
        self.pool.follow(switch, tip, now)
        if len(switch.added) > len(switch.undone):
            self._round_lengths.append(now - self._grew_at)
            self._grew_at = now
        self.head_since = now
        self._expected, self._last_wait = self._regulars(), None
        self._drop_dead_contenders()
        return switch

    def _drop_dead_contenders(self) -> None:
        self._contenders = [
            block for block in self._contenders if block.rank > self.head.rank and block in self.tree.branches
        ]
        self._refused.intersection_update(self._contenders)

    def _regulars(self) -> set[bytes]:
        """Authors worth waiting for: those who made the head on time or one round late."""
        return {author for author, slot in self.head.claims if slot >= self.head.round - 1}

    def open_slot(self, now: float, orders: Sequence[Order] = ()) -> int | None:
        """The slot that this node should train for next, if there is one."""
        me, first = self._identity.key, self.head.round + 1
        if not goes_on(self.head.standing, orders, first, self.rules):
            return None
        may_overlap = self.rules.overlap and goes_on(self.head.standing, (), first + 1, self.rules)
        slots = [first, first + 1] if may_overlap else [first]
        if me not in self._expected and self.closing_since(first, now) < math.inf:
            slots = slots[-1:]  # nobody waits for this node, so it would miss the first
        return next((slot for slot in slots if me not in self.pool.arrivals.get(slot, ())), None)

    def closing_since(self, slot: int, now: float) -> float:
        """When enough updates for `slot` had arrived to seal it, or infinity."""
        arrivals, needed = self.pool.arrivals.get(slot, {}), 1 if self.head.round else self.rules.min_peers
        first = next(islice(arrivals.values(), needed - 1, None), math.inf)
        if self.is_stranded(now) or (self.rules.by_work and not self.head.standing.workers):
            return first
        return max(first, self.votes.quantile(self.votes.faults, arrivals.items()))

    def seal_time(self, now: float) -> float:
        slot = self.head.round + 1
        arrivals = self.pool.arrivals.get(slot)
        if not arrivals or (due := self.closing_since(slot, now) + self.current.grace_seconds) == math.inf:
            return math.inf
        # If this node died with the only copy of a last seal's update, the others would finish without it.
        awaits_spread = self._unspread and slot >= last_round(self.head.standing, self.rules)
        if not (awaits_spread or self._held_back(slot)):
            due = min(due, self._regulars_done_at(slot), self._batch_since(slot, now))
        due = max(due, self.head_since)
        if now < due:
            return due  # the turn is worked out only when it matters: it costs a hash for each author
        return due + self.current.grace_seconds / 4 * math.log2(1 + self._turn(arrivals, slot))

    def _held_back(self, slot: int) -> list[bytes]:
        """Own updates that nobody has yet, if the round can do without: a slow uplink must not hold it up."""
        arrivals = self.pool.arrivals[slot]
        if self.votes.of(arrivals.keys() - {self._identity.key}) <= self.votes.faults:
            return []
        return [
            update.id
            for id_ in self._unspread
            if (update := self.pool.pending.get(id_)) and self.pool.includable.get(update.claim) is update
        ]

    def _regulars_done_at(self, slot: int) -> float:
        """When to stop waiting for regulars. It is asked for after every event, and goes through them all."""
        arrivals = self.pool.arrivals[slot]
        counts = len(arrivals), len(self.pool.arrivals.get(slot + 1, ()))
        if self._last_wait is None or self._last_wait[0] != counts:
            done_at = min(self._idle_since(slot), self._straggling_since(slot))
            if self._expected and self._expected <= arrivals.keys():
                done_at = min(done_at, max(arrivals[author] for author in self._expected))
            self._last_wait = counts, done_at
        return self._last_wait[1]

    def _idle_since(self, slot: int) -> float:
        """When most regulars had finished the next slot too: waiting longer would leave them idle."""
        arrivals, me = self.pool.arrivals[slot], self._identity.key
        voters = self._expected if me in arrivals else self._expected - {me}
        return self._most_since(voters, voters & arrivals.keys(), slot + 1)

    def _most_since(self, regulars: set[bytes], among: set[bytes], slot: int) -> float:
        """When most regulars, counting only those `among` them, had delivered for that slot."""
        votes, arrivals = self.votes, self.pool.arrivals.get(slot, {}).items()
        most = max(votes.of(regulars) // 2, votes.faults)
        return votes.quantile(most, ((author, at) for author, at in arrivals if author in among))

    def _straggling_since(self, slot: int) -> float:
        """Half a round after most regulars had delivered: sealing must be over before they are idle."""
        if not self.rules.overlap or len(self._round_lengths) < 3:
            return math.inf
        return self._most_since(self._expected, self._expected, slot) + median(self._round_lengths) / 2

    def _batch_since(self, slot: int, now: float) -> float:
        """When the run's `batch_tokens` had arrived, in updates enough to seal."""
        if self.pool.batch_since == math.inf:
            return math.inf
        return max(self.pool.batch_since, self.closing_since(slot, now))

    def _turn(self, authors: Collection[bytes], slot: int) -> int:
        """Nodes seal in an order drawn afresh each round, so that usually only the first has to."""
        if self._identity.key not in authors:
            return len(authors)
        if self._last_turn[:2] != (slot, len(authors)):  # it is asked for after every event
            salt = self._run + slot.to_bytes(8, "big")
            mine = digest(salt + self._identity.key)
            self._last_turn = slot, len(authors), sum(digest(salt + author) < mine for author in authors)
        return self._last_turn[2]

    def _seal(self, now: float) -> Block:
        held_back = self._held_back(self.head.round + 1)
        ready = (update for update in self.pool.includable.values() if update.id not in held_back)
        newest_first = sorted(ready, key=lambda update: (-update.slot, update.id))
        ids = tuple(
            sorted(update.id for update in one_for_each_invitation(newest_first)[:MAX_UPDATES_PER_SEAL])
        )
        return self.add_seal(self._identity.sign(Seal(self.head.id, ids)), now, now)

    def forget_before(self, round_: int) -> None:
        """For a log that is cut back to that round. The head chain's earlier updates are no longer held."""
        self._prune_tree(round_, -math.inf, ())
        named = {update.id for block in self.tree.blocks.values() for update in block.updates}
        self.pool.forget(self.pool.updates.keys() - self.pool.pending.keys() - named)

    def _prune_tree(self, floor: int, seen_before: float, cursors: Sequence[Block]) -> None:
        self.tree.prune(floor=floor, seen_before=seen_before, pinned=cursors)
        self._drop_dead_contenders()

    def prune(
        self,
        now: float,
        *,
        floor: int,
        last_slot: int,
        cursors: Sequence[Block],
        awaited: Iterable[bytes],
        is_short: bool = False,
    ) -> list[bytes]:
        """Bounds memory, sparing what downloads build on. Returns the updates that were dropped."""
        self._prune_tree(floor, now - 2 * self.current.patience_seconds, cursors)
        pinned = {*awaited, *(update.id for block in self.tree.branches for update in block.updates)}
        dropped = self.pool.prune(last_slot, pinned, is_short=is_short)
        self._unspread.intersection_update(self.pool.updates)
        return dropped
