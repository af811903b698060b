"""Which checkpoints a node holds, fetches, offers and lets go."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from ...ledger.chain import Block, check_checkpoint, genesis
from ...ledger.tree import window
from ...ledger.trust import Named, trusted_checkpoints
from ...net.catch_up import BEHIND, JUMPING, Links, Trigger, Weights
from ...net.context import Context
from ...net.fetch.blobs import Downloads
from ...net.fetch.requests import Fetcher
from ...net.gossip.gossip import RECORD_BYTES
from ...protocol.errors import FormatError
from ...protocol.limits import MIB
from ...protocol.messages import Data, GetCheckpoint, Offer
from ...protocol.records import Checkpoint
from ...store.log import Kept
from ..config import Config
from .log_budget import LogBudget
from .stage_views import StageViews

NEWEST_KEPT = 2
MOST_WITNESSES = 24  # where votes go by work; each may carry a long receipt
MAX_PARTIAL = 3
LEASE_SECONDS = 60.0
HEADER_BYTES = 16 * MIB
ROUNDS_PER_DOWNLOAD = 200  # that a CPU applies while a home link would fetch the weights

_log = logging.getLogger(__name__)


@dataclass
class _Goal:
    id: bytes
    since: float
    checkpoint: Checkpoint | None = None  # None until its record has come


class Checkpoints:
    def __init__(
        self,
        context: Context,
        config: Config,
        fetcher: Fetcher,
        downloads: Downloads,
        budget: LogBudget,
        views: StageViews,
        on_jump: Callable[[Checkpoint, float], None],
        now: float,
    ) -> None:
        self._manifest, self._me, self._ledger = context.manifest, context.identity.key, context.ledger
        self._log, self._blobs, self._catch_up = context.log, context.blobs, context.catch_up
        self._neighbours, self._config, self._fetcher = context.neighbours, config, fetcher
        self._downloads, self._budget, self._on_jump = downloads, budget, on_jump
        self.stage, self._views, self._asked_at = config.stage, views, -math.inf
        self._weight_bytes = 4 * self._manifest.parameters_in(self.stage)
        for kept in self._log.checkpoints():
            if kept.checkpoint.stage != self.stage:  # it has moved since
                self._log.delete_checkpoint(kept.checkpoint)
        self._kept = {kept.checkpoint.id: kept for kept in self._log.checkpoints()}
        self._newest: Checkpoint | None = None
        self._changes, self._newest_as_of = 0, (b"", 0)
        self._goal: _Goal | None = None
        self._last_jump: bytes | None = None  # kept until the head is on its chain
        self._tried_at: dict[bytes, float] = {}  # goals that stalled; infinity for those that are invalid
        self._leases: dict[bytes, float] = {}  # by weights: until when a neighbour's download protects them
        self.pinned: Callable[[], set[bytes]] = set  # weights that must stay
        if (root := self._root) and self._blobs.has(root.weights):
            self.add(root)
        views.follow(self.whole)
        self.check_disk()
        for kept in list(self._kept.values()):
            if kept.checkpoint.totals.weight > self._ledger.head.totals.weight:
                self.jump_to(kept.checkpoint, now)

    @property
    def _root(self) -> Checkpoint | None:
        """Where the log starts, unless that is a checkpoint of another stage."""
        root = self._log.root
        return (
            root if root.stage == self.stage else None if root.round else genesis(self._manifest, self.stage)
        )

    @property
    def downloading(self) -> bytes | None:
        return self._goal.checkpoint.weights if self._goal and self._goal.checkpoint else None

    @property
    def blobs_in_use(self) -> set[bytes]:
        return {kept.checkpoint.weights for kept in self._kept.values()}

    @property
    def whole(self) -> tuple[Checkpoint, ...]:
        return tuple(kept.checkpoint for kept in self._kept.values() if kept.whole)

    def _is_on_chain(self, checkpoint: Checkpoint) -> bool:
        return self._log.round_of(checkpoint.seal) == checkpoint.round

    def usable(self) -> list[Checkpoint]:
        """Those that a replica can start from, oldest first."""
        return sorted(filter(self._is_on_chain, self.whole), key=lambda checkpoint: checkpoint.round)

    @property
    def newest(self) -> Checkpoint | None:
        """Of the usable ones. It is asked for after every event, so it is worked out only after a change."""
        if self._newest_as_of != (as_of := (self._ledger.head.id, self._changes)):
            self._newest, self._newest_as_of = next(reversed(self.usable()), None), as_of
        return self._newest

    def is_extra_due(self, block: Block) -> bool:
        return self.newest is not None and self._budget.wants_checkpoint(block, self.newest)

    def is_jump_cheaper(self, rounds: int, updates: int) -> bool:
        """Than fetching and applying so much of the log. A bootstrap wants as much history as it can keep."""
        manifest, weights = self._manifest, self._weight_bytes
        log = (
            self._ledger.current.whole_payloads(rounds, updates) * manifest.payload_bytes
            + updates * RECORD_BYTES
        )
        if not self._config.trains:
            return log > max(weights, self._budget.history_bytes)
        if not (self.newest or self._can_recreate_root):  # it must download weights either way
            return rounds > 0
        return log + rounds * weights // ROUNDS_PER_DOWNLOAD > weights

    @property
    def _can_recreate_root(self) -> bool:
        return self._root is not None and bool(self._manifest.origins_of(self._root.weights))

    def add(self, checkpoint: Checkpoint, *, whole: bool = True) -> None:
        kept = Kept(checkpoint, whole)
        self._log.put_checkpoint(kept)
        self._kept.pop(checkpoint.id, None)  # of two for one round, the later one wins
        self._kept[checkpoint.id] = kept
        self._changes += 1
        self._views.follow(self.whole)

    def mark_broken(self, checkpoint: Checkpoint, *, for_good: bool) -> None:
        _log.info("Gave up the checkpoint of round %d%s", checkpoint.round, " for good" * for_good)
        self.add(checkpoint, whole=False)
        if for_good:
            self._tried_at[checkpoint.id] = math.inf

    def check_disk(self) -> None:
        """A checkpoint that has lost a chunk must not be offered, or counted as held."""
        for checkpoint in self.whole:
            if not self._blobs.has(checkpoint.weights):
                self.mark_broken(checkpoint, for_good=False)

    def is_fetching(self, now: float) -> bool:
        """Whether a download is making progress."""
        if self._goal is None:
            return False
        if self._goal.checkpoint is None:
            return now - self._goal.since <= self._downloads.stall_seconds
        return not self._downloads.is_stalled(self._goal.checkpoint.weights, now)

    def is_jumping(self, now: float) -> bool:
        return self._catch_up.state.chain in JUMPING and self.is_fetching(now)

    def jump_to(self, checkpoint: Checkpoint, now: float) -> None:
        if self._tried_at.get(checkpoint.id) != math.inf:
            self._pursue(_Goal(checkpoint.id, now, checkpoint), now)
            self._catch_up.fire(Trigger.TRUSTED, now)

    def consider(self, checkpoint: Checkpoint, now: float) -> None:
        is_newer = checkpoint.round > (self.newest.round if self.newest else -1)
        if is_newer and self._is_on_chain(checkpoint) and not self.is_fetching(now):
            self._pursue(_Goal(checkpoint.id, now, checkpoint), now)

    def tick(self, position: int | None, now: float, *, is_stuck: bool = False) -> None:
        """A node replays the log, unless it has no weights, stays behind, or is stuck at a rollback."""
        head, rules, catch_up = self._ledger.head.round, self._ledger.current, self._catch_up
        if position is not None:
            catch_up.fire(Trigger.FAR if head - position > window(rules) else Trigger.NEAR, now)
        elif self._is_fetching_in_vain(now):
            catch_up.fire(Trigger.NO_SOURCE, now)
        links, _, weights = catch_up.state
        if not self._neighbours.by_key or self.is_jumping(now):
            return
        if links is Links.ALONE and not self._budget.is_short:  # a full log must be applied to make room
            return
        if position is not None:
            if is_stuck or (weights in BEHIND and catch_up.seconds_in(weights, now) > rules.patience_seconds):
                self._seek(position, now)
            elif head - position <= rules.checkpoint_every:
                self._give_up(now)
        elif not self.is_fetching(now):
            held = self.newest.round if self.newest else -1
            if held < 0 or weights is Weights.FETCHING:
                self._seek(held, now)

    def _is_fetching_in_vain(self, now: float) -> bool:
        catch_up, patience = self._catch_up, self._ledger.current.patience_seconds
        is_late = (
            catch_up.state.weights is Weights.FETCHING
            and catch_up.seconds_in(Weights.FETCHING, now) > patience
        )
        return is_late and not self.is_fetching(now)

    def _seek(self, after_round: int, now: float) -> None:
        """Fetches a checkpoint of this chain that is past that round, trying another if one stalls."""
        if self.is_fetching(now):
            return
        if self._goal:
            self._tried_at[self._goal.id] = now
        begun = [kept.checkpoint for kept in self._kept.values() if not kept.whole]
        root = [(self._root.round, self._root.id)] if self._root else []
        options = [
            *((one.round, one.id) for one in reversed(begun) if self._is_on_chain(one)),
            *root * self._can_recreate_root,
            *((named.round, named.id) for named in self._trusted()),
            *root,
        ]
        ids = [id_ for round_, id_ in options if round_ > after_round and self._tried_at.get(id_) != math.inf]
        if self.stage and all(id_ in self._tried_at for id_ in ids):
            if (
                now > self._asked_at + self._downloads.stall_seconds
            ):  # no update names an empty stage's weights
                self._asked_at = now
                self._give_up(now)
                for peer in (peer for peer, link in self._neighbours.by_key.items() if link.serves):
                    self._neighbours.send(peer, GetCheckpoint(self.stage))
            if now < self._asked_at + self._downloads.stall_seconds / 2:
                return
        if ids:
            self._pursue(_Goal(min(ids, key=lambda id_: self._tried_at.get(id_, -math.inf)), now), now)

    def doubt(self, now: float) -> None:
        """Gives up own checkpoints that the log's authors do not confirm, and fetches theirs."""
        usable = self.usable()
        best = next(iter(self._trusted(usable)), None)
        for checkpoint in usable[1:]:
            if best is None or (checkpoint.round >= best.round and checkpoint.id != best.id):
                self.mark_broken(checkpoint, for_good=False)
                self._tried_at[checkpoint.id] = now
        if best and all(checkpoint.id != best.id for checkpoint in usable):
            self._pursue(_Goal(best.id, now), now)

    def _trusted(self, mine: list[Checkpoint] | None = None) -> list[Named]:
        own = {checkpoint.round: checkpoint.id for checkpoint in mine or ()}
        return trusted_checkpoints(
            self._ledger.tree.chain, self._ledger.rules, self._me if mine else b"", own, self.stage
        )

    def _pursue(self, goal: _Goal, now: float) -> None:
        if self._goal and self._goal.id == goal.id:
            return
        self._give_up(now)
        self._goal = goal
        known = {
            one.id: one for one in (self._root, *(kept.checkpoint for kept in self._kept.values())) if one
        }
        if checkpoint := goal.checkpoint or known.get(goal.id):
            self._download(goal, checkpoint, now)
        else:
            self._fetcher.fetch_bulk(goal.id, goal.id, self, self._on_record)

    def _give_up(self, now: float) -> None:
        if self._goal:
            self._fetcher.cancel(self._goal.id, self)
            if self._goal.checkpoint:
                self._downloads.cancel(self._goal.checkpoint.weights)
            self._goal = None
            self._catch_up.fire(Trigger.GAVE_UP, now)

    def _on_record(self, _: bytes, data: Data, now: float) -> None:
        goal = self._goal
        assert goal is not None
        try:
            checkpoint = Checkpoint.decode(data.body)
            check_checkpoint(checkpoint, self._manifest)
        except FormatError:
            self._tried_at[goal.id] = math.inf
            self._give_up(now)
            raise
        if self._is_on_chain(checkpoint) and checkpoint.stage == self.stage:
            self._download(goal, checkpoint, now)
        else:
            self._tried_at[goal.id] = now
            self._give_up(now)

    def _download(self, goal: _Goal, checkpoint: Checkpoint, now: float) -> None:
        def on_whole(now: float) -> None:
            self._goal = None
            self.add(checkpoint)
            if self._catch_up.state.chain in JUMPING:
                self._catch_up.fire(Trigger.DOWNLOADED, now)
                self._last_jump = checkpoint.id
                self._on_jump(checkpoint, now)

        _log.info("Fetching the checkpoint of round %d", checkpoint.round)
        goal.checkpoint = checkpoint
        if checkpoint.id not in self._kept:
            self.add(checkpoint, whole=False)
        self._downloads.start(
            checkpoint.weights, on_whole, now, limit=self._weight_bytes + HEADER_BYTES, first=True
        )

    def offer(self, stage: int, now: float) -> Offer:
        usable = {view.id: view for one in self.usable() if (view := self._views.of(one, stage))}
        trusted = trusted_checkpoints(self._ledger.tree.chain, self._ledger.rules, stage=stage)
        named = next((named for named in trusted if named.id in usable), None)
        checkpoint = usable[named.id] if named else next(reversed(usable.values()), self._log.root)
        self.lease(checkpoint.weights, now)
        votes, rules = self._ledger.votes, self._ledger.rules
        witnesses = sorted(
            named.witnesses.values() if named else (),
            key=lambda one: (-votes.of([one.author]), one.admission is None),
        )
        return Offer(checkpoint, tuple(witnesses[: MOST_WITNESSES if rules.by_work else rules.faults + 1]))

    def lease(self, blob: bytes, now: float) -> None:
        blob = self._views.whole_of(blob)
        if blob in self.blobs_in_use and (blob in self._leases or len(self._leases) < self._config.leases):
            self._leases[blob] = now + LEASE_SECONDS

    def collect(self, now: float) -> None:
        """Keeps the oldest checkpoint, to verify from, and the newest. Not while chunks are being written."""
        self._leases = {blob: until for blob, until in self._leases.items() if until > now}
        usable = self.usable()
        leased = [one for one in usable if one.weights in self._leases]
        unaffordable = _at_rollbacks(usable[:-NEWEST_KEPT])[::-1][self._config.spare_checkpoints :]
        if root := next(iter(unaffordable), None) or self._budget.new_root(usable, leased):
            _log.info("Cut the log back to round %d", root.round)
            self._ledger.forget_before(root.round)
            self._log.trim(root, self._ledger.pool.updates)
            usable = self.usable()
        pinned, needed = self.pinned(), [*usable[:1], *usable[-NEWEST_KEPT:], *_at_rollbacks(usable)]
        wanted = {one.id for one in (*needed, *self._archived(usable, needed))} | {
            self._goal and self._goal.id
        }
        if self._last_jump not in {one.id for one in usable}:
            wanted.add(self._last_jump)
        else:
            self._last_jump = None
        if len(usable) < NEWEST_KEPT:  # until this chain has a spare, these may be the last good weights
            others = [one for one in self.whole if one not in usable]
            wanted.update(one.id for one in sorted(others, key=lambda one: one.round)[-NEWEST_KEPT:])
        if not usable:
            wanted.update([id_ for id_, kept in self._kept.items() if not kept.whole][-MAX_PARTIAL:])
        for id_, kept in list(self._kept.items()):
            if id_ not in wanted and kept.checkpoint.weights not in {*self._leases, *pinned}:
                self._log.delete_checkpoint(kept.checkpoint)
                del self._kept[id_]
                self._blobs.delete(
                    kept.checkpoint.weights, sparing={*self.blobs_in_use, *self._manifest.assets, *pinned}
                )
        self._views.follow(self.whole)
        self._tried_at = dict(list(self._tried_at.items())[-64:])

    def _archived(self, usable: list[Checkpoint], needed: list[Checkpoint]) -> list[Checkpoint]:
        """What a bootstrap keeps besides, so that the host can roll back or export an earlier round."""
        if self._config.trains or not usable:
            return []
        earlier = [one for one in self.whole if 0 < one.round < self._log.root.round]
        by_round = {one.round: one for one in (*earlier, *usable)}
        room = self._config.spare_checkpoints - len(_at_rollbacks(usable[:-NEWEST_KEPT]))
        return [by_round[at] for at in thinned(sorted(by_round), {one.round for one in needed}, room)]


def _at_rollbacks(usable: list[Checkpoint]) -> list[Checkpoint]:
    """The log cannot be replayed past a rollback without its weights."""
    return [one for one in usable[1:] if one.round == one.standing.rolled_back_at]


def thinned(rounds: list[int], fixed: set[int], room: int) -> list[int]:
    """Up to `room` of the rounds that are not `fixed`, such that the gaps grow in step with their age."""
    kept = list(dict.fromkeys([0, *rounds]))

    def gap_without(at: int) -> float:
        return (kept[at + 1] - kept[at - 1]) / (kept[-1] - kept[at])

    while len(free := [at for at in range(1, len(kept) - 1) if kept[at] not in fixed]) > max(room, 0):
        del kept[min(free, key=gap_without)]
    return [kept[at] for at in free]
