"""Chains of seals: what makes one valid, and which of two is better."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from msgspec.structs import replace

from ..protocol.blob import BlobIndex
from ..protocol.changes import Rollback
from ..protocol.data import Deal
from ..protocol.errors import FormatError
from ..protocol.manifest import Manifest, Rules
from ..protocol.records import Checkpoint, Credit, PastSeal, Seal, Totals, Update
from ..protocol.stages import stage_indexes
from ..protocol.standing import Order, Standing
from .changes import in_force
from .membership import after_work
from .standing import after_round, goes_on, is_welcome, last_round
from .votes import Votes

MEASUREMENTS = 10
ANCHOR_ROUNDS = 4  # an update survives a reorganisation that keeps the round this far before its slot


class Obstacle(Enum):
    """Why an update cannot go into the next seal."""

    EARLY = "its round has not come yet"
    REPEAT = "its author already has an update for that round"
    ORPHANED = "the round it was computed on is not in this chain"
    STALE = "it is older than the staleness limit"
    MISPLACED = "its slot does not follow from its base"
    UNWELCOME = "its author is not invited, or has been excluded"
    HALTED = "the run is paused or over"


@dataclass(eq=False)
class Block:
    """A seal in its place in a chain. One known only from a checkpoint has no `seal` or `updates`."""

    id: bytes
    round: int
    parent: Block | None
    totals: Totals
    claims: frozenset[tuple[bytes, int]]
    seal: Seal | None = None
    updates: tuple[Update, ...] = ()
    origin: Checkpoint | None = None  # set on the block that a checkpoint stands for
    standing: Standing = field(default_factory=Standing)

    @cached_property
    def rank(self) -> tuple[int, int, bytes]:
        """A total order that depends on the chain alone; higher is better."""
        return self.totals.weight, self.totals.updates, self.id

    def ancestry(self, count: int) -> Iterator[Block]:
        """Up to `count` blocks: this one, its parent, and so on."""
        block: Block | None = self
        while block is not None and count > 0:
            yield block
            block, count = block.parent, count - 1

    def forget_beyond(self, count: int) -> None:
        *_, oldest = self.ancestry(count)
        oldest.parent = None

    def is_full(self, rules: Rules) -> bool:
        """Whether more authors were on time than can be faulty. A trusted checkpoint counts as full."""
        votes, on_time = Votes(self.standing, rules), (key for key, slot in self.claims if slot == self.round)
        return self.origin is not None or votes.of(on_time) > votes.faults

    def is_last(self, rules: Rules) -> bool:
        return self.round >= last_round(self.standing, rules)

    def is_checkpointed(self, rules: Rules) -> bool:
        """Whether every replica writes a checkpoint here, and names it in its updates."""
        every, updates = rules.checkpoint_updates, self.totals.updates
        has_grown = every and updates // every > (updates - len(self.claims)) // every
        return self.round == self.last_due_checkpoint(rules) or bool(has_grown) or self.is_last(rules)

    def is_measured(self, rules: Rules) -> bool:
        """Whether peers measure the held-out loss here: at each checkpoint, and ten times in a short run."""
        every = -(-last_round(self.standing, rules) // MEASUREMENTS)
        is_short = every < in_force(self.standing, rules).checkpoint_every
        return self.is_checkpointed(rules) or (is_short and self.round % every == 0)

    def last_due_checkpoint(self, rules: Rules) -> int:
        """By the interval in rounds, or by an order."""
        every = in_force(self.standing, rules).checkpoint_every
        return max(self.round - self.round % every, self.standing.checkpoint_due)

    @property
    def rollback(self) -> Rollback | None:
        """Its weights are then those of the rollback, whatever its updates hold."""
        return self.standing.rollback if self.standing.rolled_back_at == self.round else None

    def applies(self, update: Update) -> bool:
        """An update that was computed before a rollback earns its credit, and moves no weight."""
        return not self.standing.rolled_back_at or self.computed_at(update) >= self.standing.rolled_back_at

    def computed_at(self, update: Update) -> int:
        base = self.base_round(update)
        return max(0, update.slot - 2) if base is None else base

    def tokens_of(self, update: Update, rules: Rules) -> int:
        tokens = counted_tokens(update, in_force(self.standing, rules))
        if not rules.by_work:
            return tokens
        member = self.standing.worker_by_key.get(update.author)
        return min(tokens, member.allowance) if member else 1

    def step_tokens(self, update: Update, rules: Rules) -> int:
        """An update's part of the step is the root of this.

        Where identities are free, that must be linear in the work, or splitting a machine would pay.
        """
        tokens = self.tokens_of(update, rules)
        return tokens**2 if rules.by_work else tokens * (rules.stages if update.stage and rules.stages else 1)

    def base_of(self, update: Update) -> Block | None:
        """The block that one of this block's updates was computed on, unless a rival seal replaced it."""
        return next(
            (old for old in self.ancestry(self.round - update.slot + 3) if old.id == update.base), None
        )

    def base_round(self, update: Update) -> int | None:
        return base.round if (base := self.base_of(update)) else None

    def anchor_for(self, slot: int) -> bytes | None:
        """For an update on this block."""
        wanted = max(0, slot - ANCHOR_ROUNDS)
        return next((old.id for old in self.ancestry(ANCHOR_ROUNDS) if old.round == wanted), None)

    def checkpoint(
        self,
        run: bytes,
        rules: Rules,
        weights: bytes,
        credits: Iterable[Credit] = (),
        deal: Deal | None = None,
        stage: int = 0,
    ) -> Checkpoint:
        recent = [PastSeal(old.id, tuple(sorted(old.claims))) for old in self.ancestry(rules.staleness)]
        return Checkpoint(
            run,
            self.round,
            self.totals,
            weights,
            tuple(reversed(recent)),
            tuple(sorted(credits, key=lambda credit: credit.author)),
            self.standing,
            deal or Deal(),
            stage,
        )


def genesis(manifest: Manifest, stage: int = 0) -> Checkpoint:
    return Checkpoint(
        manifest.id, 0, Totals(), manifest.first_weights(stage), (PastSeal(manifest.id, ()),), stage=stage
    )


def stage_views(
    whole: Checkpoint, index: BlobIndex, manifest: Manifest
) -> list[tuple[Checkpoint, BlobIndex]]:
    """The checkpoint that each stage's peers write in that round, with its blob's index."""
    indexes = stage_indexes(index, manifest.stages)
    return [(replace(whole, weights=own.id, stage=stage), own) for stage, own in enumerate(indexes, 1)]


def block_at(checkpoint: Checkpoint) -> Block:
    block = None
    for round_, past in enumerate(checkpoint.recent, checkpoint.round + 1 - len(checkpoint.recent)):
        block = Block(past.id, round_, block, checkpoint.totals, frozenset(past.claims))
    assert block is not None
    block.origin, block.standing = checkpoint, checkpoint.standing
    return block


def obstacle(update: Update, parent: Block, rules: Rules) -> Obstacle | None:
    """What keeps `update` out of a seal on `parent`, if anything does."""
    slot = update.slot
    if slot == 0:
        return Obstacle.MISPLACED
    if not is_welcome(parent.standing, update, rules):
        return Obstacle.UNWELCOME
    if slot > parent.round + 2:
        return Obstacle.EARLY
    for old in parent.ancestry(rules.staleness):
        if old.id == update.base and not 1 <= slot - old.round <= 1 + rules.overlap:
            return Obstacle.MISPLACED
        is_anchor = old.round == max(0, slot - ANCHOR_ROUNDS)
        if old.id == update.base or (is_anchor and old.id == update.anchor):
            if slot > parent.round + 1:
                return Obstacle.EARLY
            return (
                None if goes_on(parent.standing, update.orders, parent.round + 1, rules) else Obstacle.HALTED
            )
        if update.claim in old.claims:
            return Obstacle.REPEAT
        if is_anchor:
            return Obstacle.ORPHANED
    return Obstacle.STALE


def extend(parent: Block, seal: Seal, updates: Sequence[Update], rules: Rules) -> Block:
    """The block that `seal` makes on `parent`, or a `FormatError` that says why it is invalid."""
    if seal.parent != parent.id or seal.updates != tuple(update.id for update in updates):
        raise FormatError("the seal does not match its parent or its updates")
    if len(one_for_each_invitation(updates)) != len(updates):
        raise FormatError("the seal admits two identities on one invitation")
    claims = frozenset(update.claim for update in updates)
    if len(claims) != len(updates):
        raise FormatError(f"the seal holds an update that is invalid: {Obstacle.REPEAT.value}")
    for update in updates:
        if problem := obstacle(update, parent, rules):
            raise FormatError(f"the seal holds an update that is invalid: {problem.value}")
    standing = after_round(parent.standing, updates, round_ := parent.round + 1, rules)
    block = Block(seal.id, round_, parent, parent.totals, claims, seal, tuple(updates), standing=standing)
    if rules.by_work:
        claimed = [counted_tokens(update, in_force(standing, rules)) for update in updates]
        unchecked = {update.author for update in updates if not block.base_of(update)}
        block.standing = after_work(standing, updates, claimed, unchecked, round_, rules)
    votes = Votes(block.standing, rules)
    block.totals = Totals(
        min(parent.totals.weight + max(0, votes.of(key for key, _ in claims) - votes.faults), 2**62),
        parent.totals.updates + len(updates),
        min(parent.totals.tokens + sum(block.tokens_of(update, rules) for update in updates), 2**62),
    )
    return block


def one_for_each_invitation(updates: Iterable[Update]) -> list[Update]:
    holders: dict[bytes, bytes] = {}
    return [
        update
        for update in updates
        if not update.admission or holders.setdefault(update.admission.author, update.author) == update.author
    ]


def covered_tokens(tokens: int, samples: int, rules: Rules) -> int:
    """Those that are within the cap, and that a receipt for so many samples covers if the run has them."""
    return min(tokens, rules.token_cap, rules.receipt_tokens * samples if rules.receipt_tokens else tokens)


def counted_tokens(update: Update, rules: Rules) -> int:
    """At least 1. Each stage of a pipeline gets its share of the tokens that pass through it."""
    tokens = max(1, covered_tokens(update.tokens, update.claimed, rules))
    return -(-tokens // (rules.stages if update.stage and rules.stages else 1))


def mean_loss(block: Block, rules: Rules) -> float:
    """0 if no author has told its own."""
    told = [(update.loss, block.tokens_of(update, rules)) for update in block.updates if update.loss]
    total = sum(count for _, count in told)
    return float(sum(loss * (count / total) for loss, count in told))


def check_update(update: Update, manifest: Manifest) -> None:
    """The checks that need no chain."""
    if update.run != manifest.id:
        raise FormatError("the update belongs to another run")
    manifest.check_release(update)
    if update.size > manifest.payload_bytes:
        raise FormatError("the update's payload is larger than the run allows")
    if (update.receipt and not manifest.rules.receipt_tokens) or (
        update.vouches and not manifest.rules.by_work
    ):
        raise FormatError("the update has a receipt or vouches, which the run does not use")
    if update.buffers and (manifest.rules.by_work or manifest.sources):
        raise FormatError("the update has buffers, which only a script's run uses")
    if update.stage > len(manifest.stages):
        raise FormatError("the update is of a stage that the run lacks")
    if not update.is_authentic:
        raise FormatError("the update's signature is wrong")
    if update.admission and not (
        manifest.rules.has_invitations and update.admission.is_for(update.author, manifest)
    ):
        raise FormatError("the update's invitation is not valid")
    for order in update.orders:
        check_order(order, manifest)


def check_order(order: Order, manifest: Manifest) -> None:
    if (order.run, order.author) != (manifest.id, manifest.author) or not order.is_authentic:
        raise FormatError("the order is not from this run's host")
    manifest.check_release(order)


def check_checkpoint(checkpoint: Checkpoint, manifest: Manifest) -> None:
    rules = manifest.rules
    if checkpoint.run != manifest.id:
        raise FormatError("the checkpoint belongs to another run")
    manifest.check_release(checkpoint)
    if checkpoint.round > last_round(checkpoint.standing, rules) or len(checkpoint.recent) != min(
        checkpoint.round + 1, rules.staleness
    ):
        raise FormatError("the checkpoint does not fit the run's rules")
    if checkpoint.stage > len(manifest.stages):
        raise FormatError("the checkpoint is of a stage that the run lacks")
    if checkpoint.round == 0 and checkpoint != genesis(manifest, checkpoint.stage):
        raise FormatError("the checkpoint replaces the run's first weights")
