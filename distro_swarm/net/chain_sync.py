"""Pulls a better chain from a neighbour: seal by seal, or from a checkpoint when that is too far."""

import logging
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from ..ledger.chain import Block, check_checkpoint, check_update
from ..ledger.tree import window
from ..ledger.trust import is_witnessed
from ..protocol.errors import FormatError
from ..protocol.identity import peer_id
from ..protocol.limits import MAX_ROUNDS
from ..protocol.messages import GetCheckpoint, GetSeals, Head, Offer
from ..protocol.records import Checkpoint, Seal
from ..protocol.reports import Notice
from .catch_up import JUMPED, Links, Trigger
from .context import Context, is_known
from .gossip.gossip import Gossip
from .gossip.streams import CLOSE_ROUNDS
from .neighbours import Misbehaviour

MAX_DISTRUST_SECONDS = 60.0

_log = logging.getLogger(__name__)


class Jumper(Protocol):
    """Downloads a checkpoint's weights, then calls `ChainSync.jumped_to`."""

    stage: int

    def jump_to(self, checkpoint: Checkpoint, now: float) -> None: ...

    def consider(self, checkpoint: Checkpoint, now: float) -> None:
        """A trusted one that no pull asked for."""

    def is_jumping(self, now: float) -> bool:
        """Whether such a download is making progress."""

    def is_jump_cheaper(self, rounds: int, updates: int) -> bool: ...


@dataclass
class _Pull:
    progress_at: float
    asked: type[GetSeals | GetCheckpoint] | None = None
    asked_for_checkpoint: bool = False
    may_decline: bool = False  # the checkpoint, since seals would do too
    cursor: Block | None = None  # the last of the neighbour's blocks that this node has
    seals: deque[Seal] = field(default_factory=deque)
    required: int = 0  # of those, from the first on: their updates are being fetched
    seen_at: float = 0.0


class ChainSync:
    def __init__(self, context: Context, gossip: Gossip, jumper: Jumper, trusted: frozenset[bytes]) -> None:
        self._manifest, self._rules, self._ledger = context.manifest, context.manifest.rules, context.ledger
        self._neighbours, self._catch_up, self._report = context.neighbours, context.catch_up, context.report
        self._gossip, self._jumper, self._trusted = gossip, jumper, trusted
        self._pulls: dict[bytes, _Pull] = {}
        self._distrust: dict[bytes, tuple[float, float]] = {}  # until when, and for how long it was
        self._last_jump: Block | None = None
        self._has_outgrown = False

    @property
    def _jump(self) -> Block | None:
        """The checkpoint that this node is catching up from."""
        return self._last_jump if self._catch_up.state.chain in JUMPED else None

    @property
    def cursors(self) -> list[Block]:
        return [block for block in (self._jump, *(pull.cursor for pull in self._pulls.values())) if block]

    @property
    def awaited(self) -> list[bytes]:
        return [id_ for pull in self._pulls.values() for seal in pull.seals for id_ in seal.updates]

    def expected_round(self, now: float) -> int | None:
        """How long the better chain is that is on its way, if one is."""
        if self._jumper.is_jumping(now) or any(map(self._is_ahead_alone, self._trusted)):
            return MAX_ROUNDS
        if not self._pulls:
            return None
        heads = (self._head(peer) for peer, pull in self._pulls.items() if not self._is_stalled(pull, now))
        return max((head.round for head in heads), default=None)

    def _is_ahead_alone(self, seed: bytes) -> bool:
        """Whether it has a better chain that this node can take only once it is stranded.

        Training meanwhile would make a heavier seal on an old round, and undo all of a lone survivor's work.
        """
        link = self._neighbours.by_key.get(seed)
        tip = self._ledger.tree.blocks.get(link.head.tip) if link and link.head else None
        return tip is not None and tip.rank > self._ledger.head.rank and not tip.is_full(self._rules)

    def is_close(self, expected_round: int | None) -> bool:
        return (expected_round or 0) <= self._ledger.head.round + CLOSE_ROUNDS

    def jumped_to(self, checkpoint: Checkpoint, now: float) -> None:
        self._last_jump = self._ledger.add_checkpoint(checkpoint, now)
        self._pulls.clear()
        self._distrust.clear()

    def forget(self, peer: bytes) -> None:
        self._pulls.pop(peer, None)
        self._distrust.pop(peer, None)

    def _head(self, peer: bytes) -> Head:
        head = self._neighbours.by_key[peer].head
        assert head is not None
        return head

    def _is_news(self, head: Head) -> bool:
        return head.tip not in self._ledger.tree.blocks and head.rank > self._ledger.head.rank

    def _idle_seconds(self, pull: _Pull, now: float) -> float:
        return now - (
            max(pull.progress_at, self._gossip.awaited_progress_at) if pull.seals else pull.progress_at
        )

    def _is_stalled(self, pull: _Pull, now: float) -> bool:
        return self._idle_seconds(pull, now) > 2 * self._ledger.current.grace_seconds

    def advance(self, now: float) -> int | None:
        """Returns `expected_round`."""
        for peer, pull in list(self._pulls.items()):
            self._continue(peer, pull, now)
        if (expected := self.expected_round(now)) is None and self._start_pull(now):
            expected = self.expected_round(now)
        if self._catch_up.state.links is Links.ALONE and self.is_close(expected):
            if self._neighbours.heads():
                self._catch_up.fire(Trigger.HEARD, now)
            elif self._catch_up.seconds_in(Links.ALONE, now) >= self._ledger.current.patience_seconds:
                self._catch_up.fire(Trigger.WAITED, now)
        return expected

    def _start_pull(self, now: float) -> bool:
        heads = self._neighbours.heads()
        if self._rules.by_work and not self._ledger.is_stranded(now):  # a stranger's word holds up no seal
            heads = [(peer, head) for peer, head in heads if self._is_known(peer)] or heads
        news = [(head.rank, peer) for peer, head in heads if self._is_news(head)]
        if not news:
            if heads and (jump := self._jump) and jump.rank <= self._ledger.head.rank:
                self._catch_up.fire(Trigger.LEVEL, now)
            return False
        usable = [
            (self._serves_history(peer), rank, peer)
            for rank, peer in news
            if peer not in self._pulls and self._distrust.get(peer, (now, 0))[0] <= now
        ]
        if usable:
            *_, peer = max(usable)
            self._pulls[peer] = pull = _Pull(now, may_decline=self._is_too_far(self._head(peer)))
            self._ask(peer, pull, now, for_checkpoint=pull.may_decline)
        return bool(usable)

    def _is_known(self, peer: bytes) -> bool:
        return is_known(self._ledger, self._neighbours, peer) or peer in self._trusted

    def _serves_history(self, peer: bytes) -> bool:
        return self._neighbours.by_key[peer].serves and not self.is_close(self._head(peer).round)

    def _is_too_far(self, head: Head) -> bool:
        is_far = head.round - self._ledger.head.round > self._rules.staleness
        return is_far and not self._jump and self._is_jump_cheaper(head.round, head.updates)

    def _is_jump_cheaper(self, round_: int, updates: int) -> bool:
        own = self._ledger.head
        return self._jumper.is_jump_cheaper(round_ - own.round, updates - own.totals.updates)

    def _ask(self, peer: bytes, pull: _Pull, now: float, *, for_checkpoint: bool = False) -> None:
        if for_checkpoint and pull.asked_for_checkpoint:
            self._fail(peer, "its checkpoint is untrusted or leads nowhere", now)
            return
        request = GetCheckpoint(self._jumper.stage) if for_checkpoint else GetSeals(self._locator(pull))
        pull.asked, pull.progress_at = type(request), now
        pull.asked_for_checkpoint |= for_checkpoint
        self._neighbours.send(peer, request)

    def _locator(self, pull: _Pull) -> tuple[bytes, ...]:
        """Seals that the neighbour may share: all the latest, then ever fewer."""
        chain = self._ledger.tree.chain
        depths = [depth for power in range(len(chain).bit_length()) if (depth := 2**power) <= len(chain)]
        known = [*(chain[-depth] for depth in depths), chain[0], *filter(None, [self._jump])]
        known.sort(key=lambda block: -block.round)
        return tuple(dict.fromkeys(block.id for block in (pull.cursor, *known) if block))

    def _continue(self, peer: bytes, pull: _Pull, now: float) -> None:
        ledger, blocks = self._ledger, self._ledger.tree.blocks
        while pull.seals:
            seal = pull.seals[0]
            if seal.id not in blocks:
                if seal.parent not in blocks:  # pruned meanwhile, or never asked for
                    self._fail(peer, "its seals follow none that this node holds", now)
                    return
                if not all(id_ in ledger.pool.updates for id_ in seal.updates):
                    break
                try:
                    ledger.add_seal(seal, pull.seen_at, now)
                except FormatError as error:
                    raise Misbehaviour(peer, error) from None
                pull.progress_at = now
            pull.cursor, pull.required = blocks[pull.seals.popleft().id], max(0, pull.required - 1)
        if not self._is_news(self._head(peer)):
            self.forget(peer)
        elif pull.cursor and ledger.is_hopeless(pull.cursor, now):
            self._fail(peer, "its chain would undo final seals", now)
        elif pull.seals:
            self._require(peer, pull, now)
        elif pull.asked is None:
            limit = ledger.head.round + 4 * window(self._ledger.current)
            self._ask(peer, pull, now, for_checkpoint=pull.cursor is not None and pull.cursor.round > limit)

    def _require(self, peer: bytes, pull: _Pull, now: float) -> None:
        """Fetches the seals' updates, as far ahead as the log has room."""
        while pull.required < len(pull.seals):
            if not self._gossip.require(
                pull.seals[pull.required].updates, peer, now, is_next=not pull.required
            ):
                break
            pull.required += 1
        if pull.required:
            return
        if not self._gossip.can_hold_round(len(pull.seals[0].updates)):
            if not self._has_outgrown:
                message = (
                    f"A round of {len(pull.seals[0].updates):,} updates does not fit this node's share "
                    "of the disk, so it cannot follow the swarm. Raise --max-disk, or free some space."
                )
                self._report(Notice("disk_limit", message))
            self._has_outgrown = True
        elif pull.cursor in self._ledger.tree.branches:  # a rival chain, too long to hold beside this one
            pull.seals.clear()
            self._ask(peer, pull, now, for_checkpoint=True)
        else:
            pull.progress_at = now  # the replica is making room

    def tick(self, now: float) -> None:
        for peer, pull in list(self._pulls.items()):
            needed = pull.seals[0].updates if pull.required else ()
            lacking = (id_ for id_ in needed if id_ not in self._ledger.pool.updates)
            if self._idle_seconds(pull, now) > 4 * self._ledger.current.patience_seconds:
                self._fail(peer, "it has stalled", now)
            elif not all(map(self._gossip.is_coming, lacking)):
                self._fail(peer, "no neighbour has one of its updates", now)

    def _fail(self, peer: bytes, reason: str, now: float) -> None:
        _log.info("Stopped pulling seals from %s: %s", peer_id(peer), reason)
        del self._pulls[peer]
        _, before = self._distrust.get(peer, (now, self._ledger.current.grace_seconds / 2))
        seconds = min(2 * before, max(MAX_DISTRUST_SECONDS, self._ledger.current.patience_seconds))
        self._distrust[peer] = now + seconds, seconds

    def _answered(self, peer: bytes, request: type[GetSeals | GetCheckpoint]) -> _Pull | None:
        pull = self._pulls.get(peer)
        if pull is None or pull.asked is not request:
            return None
        pull.asked = None
        return pull

    def on_seals(self, peer: bytes, seals: tuple[Seal, ...], now: float) -> None:
        if not (pull := self._answered(peer, GetSeals)) or not self._is_news(self._head(peer)):
            return
        blocks = self._ledger.tree.blocks
        if not seals:
            self._ask(peer, pull, now, for_checkpoint=True)
        elif (last := blocks.get(seals[-1].id)) and pull.cursor and last.round <= pull.cursor.round:
            self._fail(peer, "it sent no new seal", now)
        else:
            if not all(seal.id in blocks or seal.is_authentic for seal in seals):
                raise FormatError("it sent a seal whose signature is wrong")
            pull.seals.extend(seals)
            pull.seen_at = pull.progress_at = now

    def on_offer(self, peer: bytes, offer: Offer, now: float) -> None:
        checkpoint, pull = offer.checkpoint, self._answered(peer, GetCheckpoint)
        if not (pull or self._jumper.stage):
            return
        check_checkpoint(checkpoint, self._manifest)
        for witness in offer.witnesses:
            check_update(witness, self._manifest)
        is_trusted = checkpoint.stage == self._jumper.stage and (
            peer in self._trusted
            or is_witnessed(checkpoint, offer.witnesses, self._rules, self._ledger.head.standing)
            # A lone survivor's chain has only one witness.
            or (self._ledger.is_stranded(now) and self._is_known(peer))
        )
        if not pull:
            if is_trusted:
                self._jumper.consider(checkpoint, now)
            return
        may_decline, pull.may_decline = pull.may_decline, False
        if known := self._ledger.tree.blocks.get(checkpoint.seal):
            pull.cursor = known
        elif may_decline and (
            checkpoint.stage != self._jumper.stage
            or not self._is_jump_cheaper(checkpoint.round, checkpoint.totals.updates)
        ):
            pull.asked_for_checkpoint = False
        elif is_trusted:
            # So that an offer that leads nowhere is not asked for again at once.
            self._fail(peer, "its checkpoint comes first", now)
            self._jumper.jump_to(checkpoint, now)
        else:
            _log.info(
                "Refused %s's checkpoint of round %d: too few witnesses", peer_id(peer), checkpoint.round
            )
