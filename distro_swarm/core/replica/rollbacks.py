"""Gets the weights that a rollback names: from this node's own log if it can, and else from the swarm."""

import logging
from collections.abc import Callable, Sequence
from itertools import takewhile

from ...ledger.chain import block_at
from ...net.context import Context
from ...net.fetch.blobs import Downloads
from ...net.orders import OrderBook
from ...protocol.changes import Rollback
from ...protocol.errors import FormatError
from ...protocol.limits import MAX_UPDATES_PER_SEAL
from ...protocol.standing import Order
from .. import chores, jobs
from .checkpoints import HEADER_BYTES, Checkpoints
from .log_budget import pass_payloads

_log = logging.getLogger(__name__)


class Rollbacks:
    def __init__(
        self,
        context: Context,
        checkpoints: Checkpoints,
        downloads: Downloads,
        orders: OrderBook,
        act: Callable[[chores.Replay], None],
    ) -> None:
        self._manifest, self._ledger, self._log = context.manifest, context.ledger, context.log
        self._blobs, self._checkpoints, self._downloads = context.blobs, checkpoints, downloads
        self._orders, self._act, self._stage = orders, act, checkpoints.stage
        self._required: Rollback | None = None  # by the round that the replica is to apply next
        self._required_for = 0  # that round; two rollbacks may name the same weights
        self._held: set[bytes] = set()
        self._replayed: set[bytes] = set()
        self._invalid: set[bytes] = set()
        self.downloading: bytes | None = None
        self.is_replaying = False

    @property
    def pinned(self) -> set[bytes]:
        """Weights that must stay on this disk, since no checkpoint has yet followed their rollback."""
        standing = (self._checkpoints.newest or self._log.root).standing
        orders = (order for order in self._orders.recent if order.sequence > standing.orders)
        return {
            one.weights_of(self._stage)
            for one in (self._required, *(order.rollback for order in orders))
            if one
        }

    def carriable(self, orders: Sequence[Order]) -> tuple[Order, ...]:
        """A peer carries a rollback only once it has the weights, so that some trainer can always go on."""
        return tuple(
            takewhile(
                lambda one: not one.rollback or one.rollback.weights_of(self._stage) in self._held, orders
            )
        )

    def require(self, rollback: Rollback, round_: int) -> bool:
        """Whether its weights are here. If not, they are got before any others."""
        is_held = rollback.weights_of(self._stage) in self._held
        self._required, self._required_for = None if is_held else rollback, round_
        return is_held

    def is_stalled(self, now: float) -> bool:
        weights = self._required.weights_of(self._stage) if self._required else None
        return weights is not None and (weights in self._invalid or self._downloads.is_stalled(weights, now))

    def forget(self, weights: bytes, *, for_good: bool = False) -> None:
        """They could not be loaded."""
        self._held.discard(weights)
        self._invalid.update([weights] * for_good)

    def tick(self, now: float) -> None:
        newest = self._checkpoints.newest
        if newest and newest.round >= self._required_for:
            self._required = None
        pending = (order.rollback for order in self._orders.unapplied(self._ledger.head.standing))
        wanted = [one for one in (self._required, *pending) if one]
        self._held &= self.pinned | self._checkpoints.blobs_in_use
        if self.downloading and self.downloading not in self.pinned:
            if self.downloading != self._checkpoints.downloading:
                self._downloads.cancel(self.downloading)
            self.downloading = None
        if rollback := next(
            (one for one in wanted if one.weights_of(self._stage) not in self._held | self._invalid), None
        ):
            self._get(rollback, now)

    def _get(self, rollback: Rollback, now: float) -> None:
        weights = rollback.weights_of(self._stage)
        if self.is_replaying or weights in self._downloads.by_blob:
            return
        if self._blobs.has(weights):
            self._held.add(weights)
            self.downloading = None
        elif weights not in self._replayed and (chore := self._replay_to(rollback)):
            self._replayed.add(weights)
            self.is_replaying = True
            self._act(chore)
        else:
            _log.info("Fetching the weights of round %d, for a rollback", rollback.round)
            limit, self.downloading = 4 * self._manifest.parameters + HEADER_BYTES, weights
            self._downloads.start(weights, lambda _: None, now, limit=limit, first=True)

    def _replay_to(self, rollback: Rollback) -> chores.Replay | None:
        earlier = [one for one in self._checkpoints.usable() if one.round < rollback.round]
        if not earlier or self._log.round_of(rollback.seal) != rollback.round:
            return None
        block, rounds = block_at(base := earlier[-1]), []
        while block.round < rollback.round:
            try:
                block, job = jobs.next_round(block, self._log, self._manifest.rules, 0)
            except FormatError:
                return None
            updates = block.totals.updates - base.totals.updates
            payloads = self._log.in_whole_updates(updates, self._manifest.payload_bytes)
            is_long = updates > 2 * MAX_UPDATES_PER_SEAL or payloads > 2 * pass_payloads(self._manifest)
            if is_long or block.rollback:
                return None
            rounds.append(job)
        return chores.Replay(base.weights, tuple(rounds), is_for_rollback=True, stage=self._stage)
