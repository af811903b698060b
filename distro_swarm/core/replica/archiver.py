"""Makes a bootstrap's checkpoints from its own log, so that no trainer has to upload one."""

import logging
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...ledger.chain import Block, block_at
from ...ledger.credit import Credits, credited, credits_at
from ...ledger.deal import dealt
from ...ledger.tree import window
from ...ledger.trust import Comparison
from ...net.catch_up import Links, Trigger, Weights
from ...net.context import Context
from ...protocol.data import Deal
from ...protocol.errors import FormatError
from ...protocol.limits import MAX_UPDATES_PER_SEAL
from ...protocol.records import Checkpoint
from ...protocol.reports import Notice
from .. import chores, jobs
from .checkpoints import Checkpoints
from .log_budget import KEPT_ROUNDS, pass_payloads
from .rollbacks import Rollbacks

READ_AT_ONCE = 256  # updates; more would hold up the node

_log = logging.getLogger(__name__)


class _Step(NamedTuple):
    block: Block
    credits: Credits
    deal: Deal


class Archiver:
    """Follows the chain from its newest checkpoint, and replays all of that when the next is due."""

    def __init__(
        self,
        context: Context,
        checkpoints: Checkpoints,
        rollbacks: Rollbacks,
        act: Callable[[chores.Replay], None],
    ) -> None:
        self._manifest = manifest = context.manifest
        self._rules, self._ledger, self._log = manifest.rules, context.ledger, context.log
        self._catch_up, self._report = context.catch_up, context.report
        self._checkpoints, self._rollbacks, self._act = checkpoints, rollbacks, act
        self._comparison = Comparison(
            manifest.rules, context.identity.key, lambda update: None if update.stage else update.checkpoint
        )
        self._most_payloads = pass_payloads(manifest)
        self._base: Checkpoint | None = None
        self._is_base_named = False  # by the trainers' updates
        self._steps: deque[_Step] = deque(maxlen=KEPT_ROUNDS + 1)
        self._rounds: list[jobs.Apply] = []  # since the base
        self._lag = math.inf  # in rounds, after the last pass
        self.is_replaying = False

    @property
    def deal(self) -> Deal | None:
        return self._steps[-1].deal if self._steps else None

    @property
    def _is_at_head(self) -> bool:
        return self._steps[-1].block.id == self._ledger.head.id

    def advance(self, now: float) -> float:
        """Returns when to be called again."""
        if self.is_replaying:
            return math.inf
        if self._checkpoints.newest is not self._base:
            self._start_from(self._checkpoints.newest, now)
        if not self._steps or self._catch_up.state.weights is Weights.FETCHING or self._is_at_head:
            return math.inf
        while self._steps and self._log.round_of(self._steps[-1].block.id) is None:
            self._steps.pop()
            del self._rounds[-1:]
        if not self._steps:
            self._start_from(self._base, now)
        until = self._steps[-1].block.totals.updates + READ_AT_ONCE
        while self._steps and not (self.is_replaying or self._is_at_head or self._awaits_rollback(now)):
            if self._steps[-1].block.totals.updates >= until:
                return now
            self._read_round(now)
        return math.inf

    def _awaits_rollback(self, now: float) -> bool:
        after = self._steps[-1].block.round + 1
        if self._ledger.head.standing.rolled_back_at < after:
            return False
        standing = self._log.standing_at(after)
        if (
            not standing.rollback
            or standing.rolled_back_at != after
            or self._rollbacks.require(standing.rollback, after)
        ):
            return False
        if self._rollbacks.is_stalled(now):
            self._catch_up.fire(Trigger.OUTRUN, now)
        return True

    def _start_from(self, base: Checkpoint | None, now: float) -> None:
        self._base, self._rounds = base, []
        self._steps.clear()
        if base:
            self._steps.append(_Step(block := block_at(base), credits_at(base), base.deal))
            self._is_base_named = block.is_checkpointed(self._rules)
            if self._is_base_named:
                self._comparison.record(block, base.id)
            self._catch_up.fire(Trigger.STORED, now)

    def _read_round(self, now: float) -> None:
        base, before = self._base, self._steps[-1]
        assert base is not None
        try:
            block, job = jobs.next_round(before.block, self._log, self._rules, KEPT_ROUNDS)
        except FormatError:  # the ledger took this seal, so the checkpoint must have lied about the past
            self._checkpoints.mark_broken(base, for_good=True)
            self._start_from(None, now)
            return
        credits, deal = (
            credited(before.credits, [block], self._rules),
            dealt(before.deal, block, self._manifest),
        )
        self._steps.append(_Step(block, credits, deal))
        if block.rollback:
            self.on_replayed(chores.Replayed(block.rollback.weights), now)
            return
        self._rounds.append(job)
        updates = block.totals.updates - base.totals.updates
        payloads = self._log.in_whole_updates(updates, self._manifest.payload_bytes)
        is_long = updates >= MAX_UPDATES_PER_SEAL or payloads >= self._most_payloads
        if block.is_checkpointed(self._rules) or is_long or self._checkpoints.is_extra_due(block):
            self.is_replaying = True
            self._act(chores.Replay(base.weights, tuple(self._rounds)))
        elif self._is_base_named:
            self._comparison.record(block, base.id)
        if self._comparison.is_outvoted and not self.is_replaying:
            self._report(Notice("repairing", "This node's checkpoint differs from the peers'. Replacing it."))
            self._comparison.restart(self._ledger.head.round, was_right=True)
            self._checkpoints.doubt(now)
            self._start_from(None, now)

    def on_replayed(self, result: chores.Replayed, now: float) -> None:
        self.is_replaying = False
        block, credits, deal = self._steps[-1]
        if self._log.round_of(block.id) is None and not result.weights:
            return  # it was undone meanwhile, and its payloads let go
        if not result.weights:
            _log.warning("Could not replay up to round %d: %s", block.round, result.problem)
            self._checkpoints.check_disk()
            self._catch_up.fire(Trigger.OUTRUN, now)
            return
        self._checkpoints.add(
            block.checkpoint(self._manifest.id, self._rules, result.weights, credits.values(), deal)
        )
        self._checkpoints.collect(now)  # the next pass may begin at once
        self._start_from(self._checkpoints.newest, now)
        lag = (
            self._ledger.head.round - block.round if self._catch_up.state.links is Links.SYNCED else math.inf
        )
        if max(self._lag, window(self._ledger.current)) < lag < math.inf:
            self._catch_up.fire(Trigger.OUTRUN, now)
        self._lag = lag
