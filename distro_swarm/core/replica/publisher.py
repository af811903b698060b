"""Turns a peer's training into signed updates."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from ...ledger.batch import payload_size
from ...ledger.chain import Block
from ...ledger.standing import FINDING_ROUNDS
from ...net.context import Context
from ...net.gossip.gossip import Gossip
from ...net.orders import OrderBook
from ...optim.contribution import Contribution
from ...protocol.admission import Pass
from ...protocol.codec import digest
from ...protocol.limits import MAX_FINDINGS_PER_UPDATE, MIB
from ...protocol.records import Update, piece_hashes
from ...protocol.reports import Notice
from ...protocol.standing import Evidence, Finding, Standing
from .. import chores, jobs
from .own_updates import OwnUpdates

MOST_EVIDENCE = 256
EVIDENCE_BYTES = 128 * MIB


class Publisher:
    def __init__(
        self,
        context: Context,
        admission: Pass | None,
        gossip: Gossip,
        orders: OrderBook,
        act: Callable[[chores.Sync], None],
    ) -> None:
        self._manifest = manifest = context.manifest
        self._run, self._rules, self._identity = manifest.id, manifest.rules, context.identity
        self._ledger, self._log, self._report, self._act = context.ledger, context.log, context.report, act
        self._admission, self._gossip, self._orders = admission, gossip, orders
        self.own = OwnUpdates(context)
        room = max(8, min(MOST_EVIDENCE, EVIDENCE_BYTES // manifest.payload_bytes))
        self._evidence: deque[Evidence] = deque(maxlen=room if manifest.rules.audits else 0)
        self._skips, self._rest_until = 0, -math.inf
        self._named = b""  # the checkpoint in its last update
        self._unsynced: tuple[Update, bytes] | None = None

    @property
    def is_syncing(self) -> bool:
        return self._unsynced is not None

    def witness(self, block: Block, shares: Sequence[Contribution]) -> None:
        """Keeps an applied round for the auditor."""
        for update, share in zip(block.updates, shares, strict=True):
            if (arrived := self._ledger.pool.since.get(update.id)) is not None:
                self._evidence.append(
                    Evidence(update.author, update.slot, share.tokens, share.payload, arrived)
                )

    def next_job(self, now: float) -> jobs.Train | None:
        """For weights that are at the head."""
        head, key = self._ledger.head, self._identity.key
        slot = self._ledger.open_slot(now, self._orders.unapplied(head.standing))
        if slot is None or self.is_syncing or now < self._rest_until or self._gossip.is_backed_up(now):
            return None
        self.own.begin_batch()
        landed = tuple(self._evidence)
        self._evidence.clear()
        return jobs.Train(
            sample_seed=digest(key + self._skips.to_bytes(8)) if self._skips else key,  # others after a skip
            slot=slot,
            put_back=self.own.take_lost(),
            landed=landed,
            barred=frozenset(head.standing.bar_on if self._rules.audits else ()),
            me=key,
            payload_bytes=payload_size(head, self._manifest),
        )

    def skip(self, outcome: jobs.Skipped, now: float) -> None:
        self._skips += 1
        self._rest_until = now + min(2 ** min(self._skips, 20) / 64, self._rules.patience_seconds)
        if self._skips.bit_count() == 1:
            self._report(Notice(outcome.kind, outcome.reason))

    def publish(
        self, trained: jobs.Trained, slot: int, at: jobs.Position, dissenters: Iterable[bytes], seconds: float
    ) -> None:
        assert at.checkpoint is not None
        payload, standing = trained.payload, at.block.standing
        # A joiner knows no members, so the first update that names a checkpoint must show its right to vouch.
        shows_pass = self._identity.key not in standing.holders or at.checkpoint != self._named
        self._skips, self._named = 0, at.checkpoint
        findings = (*trained.findings, *(Finding(author, "corrupt") for author in dissenters))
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
                orders=self._orders.unapplied(standing),
                findings=self._unlogged(findings, standing, slot) if self._rules.audits else (),
                seconds=min(seconds, self._rules.round_seconds) if self._rules.batch_tokens else 0.0,
            )
        )
        # A node that forgot its own update in a power cut would sign another for the same slot.
        self._log.put_update(update, payload)
        self._unsynced = update, payload
        self._act(chores.Sync())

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
