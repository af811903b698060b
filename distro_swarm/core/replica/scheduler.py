"""Keeps a replica on the ledger's head, and trains whenever it is there."""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ...ledger.batch import batch_seconds
from ...ledger.chain import Block, block_at
from ...ledger.credit import credited, credits_at
from ...ledger.deal import dealt
from ...ledger.trust import Comparison
from ...net.catch_up import REBUILDING, Trigger, Weights
from ...net.context import Context
from ...protocol.errors import FormatError
from ...protocol.records import Checkpoint
from ...protocol.reports import HeldOut, Notice, Report
from ...store.log import LogDamaged
from .. import jobs
from ..config import Config
from ..jobs import Position
from ..reporting import Reporter
from .checkpoints import Checkpoints
from .publisher import Publisher
from .rollbacks import Rollbacks
from .shard_cache import ShardCache

MAX_UNDO = 4

Then = Callable[[jobs.Outcome, float], None]

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        context: Context,
        config: Config,
        checkpoints: Checkpoints,
        shard_cache: ShardCache,
        rollbacks: Rollbacks,
        publisher: Publisher,
        reporter: Reporter,
        act: Callable[[jobs.Job | jobs.WrapUp | Report], None],
    ) -> None:
        self._manifest = manifest = context.manifest
        self._rules, self._act, self._reporter = manifest.rules, act, reporter
        self._ledger, self._log, self._catch_up = context.ledger, context.log, context.catch_up
        self._checkpoints, self._shard_cache, self.publisher = checkpoints, shard_cache, publisher
        self._rollbacks = rollbacks
        self._comparison = Comparison(
            manifest.rules, context.identity.key, lambda one: one.state_of(config.stage)
        )
        self._stage = config.stage
        self.at: Position | None = None
        self._running: list[tuple[jobs.Job, Then]] = []  # a second is an `Apply` beside a `Train`
        self._base: Position | None = None  # of the last `Train`
        self._applies_while_training, undo_bytes = config.applies_while_training, config.undo_bytes
        # It takes two copies of the weights to undo more than one round at any time.
        undo_depth = (
            MAX_UNDO if undo_bytes >= 2 * 4 * manifest.parameters_in(config.stage) else min(1, undo_bytes)
        )
        self._undo: deque[Position] = deque(maxlen=undo_depth)
        self._wants_measuring = False
        self._began_at = self._ends_at = 0.0  # the last `Train`
        self._wrapped_up_at = math.inf
        self._outvoted: Position | None = None  # what the last repair compares its result with

    @property
    def job(self) -> jobs.Job | None:
        return self._running[0][0] if self._running else None

    @property
    def is_at_rest(self) -> bool:
        is_idle = self.job is None and not self.publisher.is_syncing
        return is_idle and self.at is not None and self.at.block.id == self._ledger.head.id

    def _start(self, job: jobs.Job, then: Then) -> None:
        _log.debug("Job: %s", type(job).__name__)
        self._running.append((job, then))
        self._act(job)

    def on_outcome(self, outcome: jobs.Outcome, now: float) -> None:
        _, then = self._running.pop(-1 if isinstance(outcome, jobs.Moved | jobs.NotApplied) else 0)
        then(outcome, now)

    def advance(self, now: float, *, may_train: bool) -> float:
        """Starts the next job, if it can. Returns when to be called again."""
        running, at, head = self.job, self.at, self._ledger.head
        if isinstance(running, jobs.Train):
            has_room = self._applies_while_training and len(self._running) == 1
            has_room &= head.standing.rolled_back_at == running.standing.rolled_back_at
            if has_room and at and at is self._base and at.block.round < head.round and self._is_on_chain(at):
                self._apply(at, now)
            return self._watch_training(running.slot, now)
        if running:
            return math.inf
        if at is None:
            is_doubted = self._catch_up.state.weights is Weights.DOUBTED
            if not (self._shard_cache.lacking_assets or (is_doubted and self._checkpoints.is_fetching(now))):
                self._load_newest(-1, now)
        elif at.block.id != head.id and not self._is_on_chain(at):
            self._go_back(now)
        elif at.checkpoint is None or self._checkpoints.is_extra_due(at.block):
            self._save(at)
        elif at.block.round < head.round:
            beyond = at.block.round + self._ledger.current.checkpoint_every
            if self._awaits_rollback(at):
                self._load_newest(at.block.round, now)
            elif not (head.round > beyond and self._load_newest(beyond, now)):
                self._apply(at, now)
        elif self._wants_measuring:
            self._measure(at)
        elif may_train and (job := self.publisher.next_job(at.deal, now)):
            self._train(at, job, now)
            return self._watch_training(job.slot, now)
        return math.inf

    def _awaits_rollback(self, at: Position) -> bool:
        if self._ledger.head.standing.rolled_back_at <= at.block.round:
            return False
        standing = self._log.standing_at(after := at.block.round + 1)
        is_next = standing.rolled_back_at == after
        return (
            is_next
            and standing.rollback is not None
            and not self._rollbacks.require(standing.rollback, after)
        )

    def _is_on_chain(self, position: Position) -> bool:
        return self._log.round_of(position.block.id) is not None

    def _arrive(self, position: Position) -> None:
        self.at = position
        self._reporter.went_to(position.block.round)
        self.publisher.checking.arrive(position.block, position.deal)
        self._comparison.record(position.block, position.state)

    def _unload(self, now: float, why: Trigger = Trigger.UNLOADED) -> None:
        self.at = None
        self._catch_up.fire(why, now)

    def _load_newest(self, after_round: int, now: float) -> bool:
        usable = self._checkpoints.usable()
        if not usable or usable[-1].round <= after_round:
            return False
        checkpoint = usable[-1]
        self._unload(now)
        self._undo.clear()
        self._start(
            jobs.Load(checkpoint.weights), lambda outcome, now: self._on_loaded(checkpoint, outcome, now)
        )
        return True

    def _on_loaded(self, checkpoint: Checkpoint, outcome: jobs.Outcome, now: float) -> None:
        if isinstance(outcome, jobs.Moved):
            credits = credits_at(checkpoint)
            self._arrive(
                Position(
                    block_at(checkpoint),
                    outcome.state,
                    checkpoint.id,
                    credits,
                    checkpoint.deal,
                    outcome.stage_states,
                )
            )
            self._catch_up.fire(Trigger.LOADED, now)
            self._wants_measuring = True
        elif isinstance(outcome, jobs.Unreadable):
            if outcome.blob in self._manifest.assets:
                self._shard_cache.fetch_asset(outcome.blob, now)
            else:
                self._checkpoints.mark_broken(checkpoint, for_good=outcome.is_invalid)

    def _go_back(self, now: float) -> None:
        for rounds, position in enumerate(reversed(self._undo), 1):
            if self._is_on_chain(position):
                for _ in range(rounds):
                    self._undo.pop()
                self._start(jobs.Rewind(rounds), lambda *_, to=position: self._arrive(to))
                return
        self._unload(now)
        if not self._shard_cache.lacking_assets:
            self._load_newest(-1, now)

    def _apply(self, at: Position, now: float) -> None:
        self._undo.append(at)
        if self._ledger.head.round - at.block.round > (self._undo.maxlen or 0):
            self._undo.clear()
        try:
            block, job = jobs.next_round(at.block, self._log, self._rules, len(self._undo))
        except FormatError:  # the ledger took this seal, so the checkpoint must have lied about the past
            self._checkpoints.mark_broken(self._checkpoints.usable()[-1], for_good=True)
            self._unload(now)
            return
        if block.rollback:
            self._undo.clear()
        step = jobs.Load(block.rollback.weights_of(self._stage)) if block.rollback else job
        self._start(step, lambda outcome, now: self._on_applied(at, block, outcome, now))

    def _on_applied(self, before: Position, block: Block, outcome: jobs.Outcome, now: float) -> None:
        if isinstance(outcome, jobs.NotApplied):
            if self._log.round_of(block.id) is not None:
                raise LogDamaged(outcome.reason)
            self._undo.clear()
            return
        if isinstance(outcome, jobs.Unreadable):  # a rollback's weights, which may be half loaded
            self._rollbacks.forget(outcome.blob, for_good=outcome.is_invalid)
            self._unload(now)
            return
        assert isinstance(outcome, jobs.Moved)
        self.publisher.witness(block, outcome.shares, before.deal)
        is_due = block.is_checkpointed(self._rules)
        credits, deal = (
            credited(before.credits, [block], self._rules),
            dealt(before.deal, block, self._manifest),
        )
        self._arrive(
            Position(
                block,
                outcome.state,
                None if is_due else before.checkpoint,
                credits,
                deal,
                outcome.stage_states,
            )
        )
        stages = {self._stage: outcome.state} if self._stage else dict(enumerate(outcome.stage_states, 1))
        self._reporter.applied(block, outcome.state, deal, stages)
        self._wants_measuring |= block.id == self._ledger.head.id and block.is_measured(self._rules)
        if self._catch_up.state.weights in REBUILDING:
            if (old := self._outvoted) and block.round >= old.block.round:
                self._end_repair((block.id, outcome.state) == (old.block.id, old.state), now)
        elif self._comparison.is_outvoted:
            self._act(Notice("repairing", "This replica's weights differ from the others'. Rebuilding them."))
            self._outvoted = self.at
            self._unload(now, Trigger.OUTVOTED)
            self._checkpoints.doubt(now)

    def _end_repair(self, is_unchanged: bool, now: float) -> None:
        if is_unchanged:
            message = "Rebuilding gave the same weights, so the fault is most likely another peer's."
        else:
            message = "The weights are rebuilt. If this recurs, check this machine's memory."
        self._act(Notice("repaired", message))
        self._catch_up.fire(Trigger.REBUILT, now)
        self._comparison.restart(self._ledger.head.round, was_right=is_unchanged)

    def _save(self, at: Position) -> None:
        def on_saved(outcome: jobs.Outcome, now: float) -> None:
            assert isinstance(outcome, jobs.Saved)
            checkpoint = at.block.checkpoint(
                self._manifest.id, self._rules, outcome.weights, at.credits.values(), at.deal, self._stage
            )
            self._checkpoints.add(checkpoint)
            if at.checkpoint is None:
                self.at, self._wants_measuring = replace(at, checkpoint=checkpoint.id), True

        self._start(jobs.Save(), on_saved)

    def _measure(self, at: Position) -> None:
        def on_measured(outcome: jobs.Outcome, now: float) -> None:
            if isinstance(outcome, jobs.Unreadable):
                self._shard_cache.fetch_asset(outcome.blob, now)
            elif (
                isinstance(outcome, jobs.Measured)
                and outcome.loss is not None
                and math.isfinite(outcome.loss)
            ):
                self._act(HeldOut(at.block.round, outcome.loss, outcome.sources))

        self._wants_measuring = False
        self._start(jobs.Measure(at.block.standing), on_measured)

    def _train(self, at: Position, job: jobs.Train, now: float) -> None:
        def on_trained(outcome: jobs.Outcome, now: float) -> None:
            if isinstance(outcome, jobs.Skipped):
                self.publisher.skip(outcome, job, at, now)
            else:
                assert isinstance(outcome, jobs.Trained)
                # The time that it was given, so that what follows a batch does not lengthen the next.
                seconds = min(now, self._wrapped_up_at) - self._began_at
                self.publisher.publish(outcome, job, at, self._comparison.dissenters(), seconds)

        self._base, self._began_at, self._wrapped_up_at = at, now, math.inf
        rules = self._ledger.current
        self._ends_at = now + batch_seconds(at.block, rules) if rules.batch_tokens else math.inf
        self._start(job, on_trained)

    def _watch_training(self, slot: int, now: float) -> float:
        base, head = self._base, self._ledger.head
        if self._wrapped_up_at < math.inf or base is None:
            return math.inf
        due = min(
            self._ledger.closing_since(slot, now) + self._ledger.current.grace_seconds / 4, self._ends_at
        )
        is_of_use = head.round < slot and head.standing.rolled_back_at <= base.block.round
        if now < due and is_of_use and (head.id == base.block.id or self._is_on_chain(base)):
            return due
        self._wrapped_up_at = now
        self._act(jobs.WrapUp())
        return math.inf
