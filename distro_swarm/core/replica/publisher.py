"""Turns a peer's training into signed updates."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from ...ledger.batch import payload_size
from ...ledger.chain import Block, counted_tokens
from ...ledger.changes import in_force
from ...ledger.deal import dealer_of
from ...ledger.evidence import Evidence, assigned_basis
from ...ledger.standing import FINDING_ROUNDS, is_member, last_round
from ...net.context import Context
from ...net.gossip.gossip import Gossip
from ...net.orders import OrderBook
from ...optim.contribution import Contribution
from ...protocol.codec import digest
from ...protocol.data import Deal, Span
from ...protocol.limits import MAX_FINDINGS_PER_UPDATE, MIB
from ...protocol.records import Update, piece_hashes
from ...protocol.reports import Notice
from ...protocol.standing import Finding, Order, Standing
from .. import chores, jobs
from ..config import Config
from .checking import Checking, trial_seed
from .own_updates import OwnUpdates
from .rollbacks import Rollbacks

IDLE_BATCHES = 12
BUFFER_ROUNDS = 16
MOST_EVIDENCE = 256
EVIDENCE_BYTES = 128 * MIB
EMPTY_PAYLOAD = b"\0"  # no round applies it


class Publisher:
    def __init__(
        self,
        context: Context,
        config: Config,
        gossip: Gossip,
        orders: OrderBook,
        rollbacks: Rollbacks,
        checking: Checking,
        act: Callable[[chores.Sync], None],
    ) -> None:
        self._manifest = manifest = context.manifest
        self._run, self._rules, self._identity = manifest.id, manifest.rules, context.identity
        self._ledger, self._log, self._report, self._act = context.ledger, context.log, context.report, act
        self._admission, self._gossip, self._orders = config.admission, gossip, orders
        self._stage = config.stage
        self._rollbacks, self.checking = rollbacks, checking
        unlanded = (one for one in self._ledger.pool.pending.values() if one.author == self._identity.key)
        own = sorted(unlanded, key=lambda update: update.slot)
        # The samples of its latest batches, which the chain may not know of yet.
        self._used: deque[tuple[Span, ...]] = deque(
            (one.spans for one in own), maxlen=manifest.rules.staleness
        )
        self._idle = 0  # batches in a row with no pipeline
        self._samples = 1  # in its last batch
        self.own = OwnUpdates(context)
        room = max(8, min(MOST_EVIDENCE, EVIDENCE_BYTES // manifest.payload_bytes))
        self._evidence: deque[Evidence] = deque(maxlen=room if manifest.rules.audits else 0)
        self._skips, self._rest_until = 0, -math.inf
        self._named = b""  # the checkpoint in its last update
        self._unsynced: tuple[Update, bytes] | None = None

    @property
    def is_syncing(self) -> bool:
        return self._unsynced is not None

    def witness(self, block: Block, shares: Sequence[Contribution], before: Deal) -> None:
        """Keeps an applied round for the auditor."""
        if not self._rules.audits or self._manifest.stages:
            return
        dealer = dealer_of(before, block.standing, self._manifest)
        for update, share in zip(filter(block.applies, block.updates), shares, strict=True):
            if (arrived := self._ledger.pool.since.get(update.id)) is not None:
                hand = dealer.hand_of(update) if dealer else None
                tokens = counted_tokens(update, in_force(block.standing, self._rules))
                self._evidence.append(
                    Evidence(update.author, update.slot, tokens, share.payload, arrived, hand)
                )

    def _carried(self, standing: Standing) -> tuple[Order, ...]:
        return self._rollbacks.carriable(self._orders.unapplied(standing))

    def next_job(self, deal: Deal, now: float) -> jobs.Train | None:
        """For weights that are at the head."""
        head, key = self._ledger.head, self._identity.key
        if self._rules.by_work and not (self._admission or is_member(head.standing, key)):
            return self._next_trial(head) if now >= self._rest_until else None
        slot = self._ledger.open_slot(now, self._carried(head.standing))
        if slot is None or self.is_syncing or now < self._rest_until or self._gossip.is_backed_up(now):
            return None
        self.own.begin_batch()
        landed = tuple(self._evidence)
        self._evidence.clear()
        dealer = dealer_of(deal, head.standing, self._manifest)
        used = (span for spans in self._used for span in spans)
        takes_others = self._skips and not self._rules.receipt_tokens  # samples, after a skip
        return jobs.Train(
            sample_seed=digest(key + self._skips.to_bytes(8)) if takes_others else key,
            slot=slot,
            put_back=self.own.take_lost(),
            landed=landed,
            barred=frozenset(head.standing.bar_on if self._rules.audits else ()),
            me=key,
            payload_bytes=payload_size(head, self._manifest),
            standing=head.standing,
            hand=dealer.hand_for(key, slot, used) if dealer else None,
            cases=self.checking.cases(),
            accused=frozenset(one.finding.accused for one in head.standing.accusations),
            basis=assigned_basis(self._manifest, key, slot),
        )

    def _next_trial(self, head: Block) -> jobs.Train | None:
        if not self.checking.is_trial_due(head):
            return None
        key, slot = self._identity.key, head.round + 1
        hand = self.checking.trial_hand(key, head.id, slot)
        seed = trial_seed(key, head.id)
        return jobs.Train(seed, slot, (), me=key, standing=head.standing, hand=hand, is_trial=True)

    def skip(self, outcome: jobs.Skipped, job: jobs.Train, at: jobs.Position, now: float) -> None:
        if outcome.kind == "no_pipeline":  # it has waited already, and must be ready when one comes
            self._idle += 1
            if self._idle == IDLE_BATCHES:
                self._report(Notice(outcome.kind, outcome.reason))
            return
        if outcome.kind == "non_finite" and not job.is_trial:
            if job.hand:  # one of its samples may be the cause
                self._used.append(job.hand.used(self._samples))
            if self._carried(at.block.standing):  # the order that mends a diverged run must get in
                loss = median([update.loss for update in at.block.updates] or [0.0])
                self.publish(jobs.Trained(EMPTY_PAYLOAD, 1, loss), job, at, (), 0.0)
        self._skips += 1
        self._rest_until = now + min(2 ** min(self._skips, 20) / 64, self._ledger.current.patience_seconds)
        if self._skips == 1 or (self._skips.bit_count() == 1 and outcome.kind != "budget_spent"):
            self._report(Notice(outcome.kind, outcome.reason))

    def publish(
        self,
        trained: jobs.Trained,
        job: jobs.Train,
        at: jobs.Position,
        dissenters: Iterable[bytes],
        seconds: float,
    ) -> None:
        assert at.checkpoint is not None
        if job.is_trial:
            self.checking.apply(trained, job.slot, at.block)
            return
        self.checking.take(trained.verdicts)
        payload, standing, slot, rules = trained.payload, at.block.standing, job.slot, self._ledger.current
        spans = job.hand.used(trained.samples) if job.hand else ()
        self._used.append(spans)
        self._samples = max(trained.samples, 1)
        # A joiner knows no members, so the first update that names a checkpoint must show its right to vouch.
        shows_pass = self._identity.key not in standing.holders or at.checkpoint != self._named
        self._skips, self._idle, self._named = 0, 0, at.checkpoint
        corrupt = (Finding(author, "corrupt") for author in dissenters)
        findings = (*self.checking.findings, *trained.findings, *corrupt)
        update = self._identity.sign(
            Update(
                run=self._run,
                base=at.block.id,
                slot=slot,
                tokens=trained.tokens,
                loss=trained.loss,
                state=at.state,
                checkpoint=at.checkpoint,
                size=len(payload),
                pieces=piece_hashes(payload),
                anchor=at.block.anchor_for(slot),
                admission=self._admission if shows_pass else None,
                orders=self._carried(standing),
                findings=self._unlogged(findings, standing, slot) if self._rules.audits else (),
                seconds=min(seconds, rules.round_seconds) if rules.batch_tokens else 0.0,
                samples=trained.samples if job.hand else 0,
                spans=spans,
                stage=self._stage,
                stage_states=at.stage_states,
                receipt=trained.receipt,
                buffers=trained.buffers if self._are_buffers_due(trained, slot, standing) else b"",
                vouches=self.checking.unlogged_vouches(standing),
            )
        )
        # A node that forgot its own update in a power cut would sign another for the same slot.
        self._log.put_update(update, payload)
        self._unsynced = update, payload
        self._act(chores.Sync())

    def _are_buffers_due(self, trained: jobs.Trained, slot: int, standing: Standing) -> bool:
        """Large ones go only now and then, and wherever the weights may be kept."""
        is_small, every = (
            4 * len(trained.buffers) <= len(trained.payload),
            self._ledger.current.checkpoint_every,
        )
        is_kept = (
            slot % every == 0 or slot >= last_round(standing, self._rules) - 1 or self._carried(standing)
        )
        return self._manifest.can_change and bool(is_small or is_kept or slot % BUFFER_ROUNDS == 0)

    def on_synced(self, now: float) -> None:
        assert self._unsynced is not None
        (update, payload), self._unsynced = self._unsynced, None
        self._gossip.spread(update, now)
        self.own.add(update, payload)

    def _unlogged(self, findings: Iterable[Finding], standing: Standing, slot: int) -> tuple[Finding, ...]:
        logged = {
            one.finding.accused
            for one in standing.accusations
            if one.accuser == self._identity.key and slot - one.round < FINDING_ROUNDS // 2
        }
        new = (one for one in findings if one.accused not in logged and one.accused not in standing.bar_on)
        return tuple(new)[:MAX_FINDINGS_PER_UPDATE]
