"""The records that make up a run's log."""

import math
from functools import cached_property
from typing import Annotated

from msgspec import Meta

from .admission import Pass
from .codec import Count, Hash, Key, Record, Struct, digest, pack
from .data import Deal, Span
from .identity import NOBODY, Signature, Signed
from .limits import (
    MAX_CREDITED,
    MAX_FINDINGS_PER_UPDATE,
    MAX_ORDERS_PER_UPDATE,
    MAX_PAYLOAD_BYTES,
    MAX_PIECES,
    MAX_SPANS_PER_UPDATE,
    MAX_STAGES,
    MAX_STALENESS,
    MAX_UPDATES_PER_SEAL,
    PIECE_BYTES,
)
from .release import Release
from .stages import StageNumber
from .standing import Buffers, Finding, Order, Round, Standing
from .work import Receipt, Vouch, claimed_samples


def piece_hashes(payload: bytes) -> tuple[bytes, ...]:
    view = memoryview(payload)
    return tuple(digest(view[start : start + PIECE_BYTES]) for start in range(0, len(view), PIECE_BYTES))


class Update(Signed, frozen=True, tag="update/1"):
    """One peer's work for one round. The payload travels beside it, in pieces named here."""

    run: Hash
    base: Hash  # the seal whose weights it was computed on
    slot: Round  # the round it is meant for: the base's + 1, or + 2 when overlapping
    tokens: Annotated[int, Meta(ge=1, le=2**48)]
    loss: float  # 0 if its author does not say
    state: Hash  # checksum of the author's weights at the base
    checkpoint: Hash  # the author's newest checkpoint at or before the base
    size: Annotated[int, Meta(ge=1, le=MAX_PAYLOAD_BYTES)]
    pieces: Annotated[tuple[Hash, ...], Meta(max_length=MAX_PIECES)]
    anchor: Hash | None = None  # an ancestor of the base, for when a rival seal replaces that
    admission: Pass | None = None  # until the chain lists its author, and once for each checkpoint
    orders: Annotated[tuple[Order, ...], Meta(max_length=MAX_ORDERS_PER_UPDATE)] = ()  # that its base lacks
    findings: Annotated[tuple[Finding, ...], Meta(max_length=MAX_FINDINGS_PER_UPDATE)] = ()
    author: Key = NOBODY
    signature: Signature = b""
    # In a run with batch_tokens: how long its author trained for it.
    seconds: Annotated[float, Meta(ge=0, le=86_400), Release(0, 2)] = 0.0
    # In a run with sources: how many samples it took, and those of them that its author had been dealt.
    samples: Annotated[Count, Release(0, 2)] = 0
    spans: Annotated[tuple[Span, ...], Meta(max_length=MAX_SPANS_PER_UPDATE), Release(0, 2)] = ()
    stage: Annotated[StageNumber, Release(0, 2)] = (
        0  # that its author holds; `state` and `checkpoint` are of that
    )
    # From a whole-model peer in a run with stages: each one's checksum.
    stage_states: Annotated[tuple[Hash, ...], Meta(max_length=MAX_STAGES), Release(0, 2)] = ()
    receipt: Annotated[Receipt, Release(0, 2)] = b""
    vouches: Annotated[tuple[Vouch, ...], Meta(max_length=MAX_FINDINGS_PER_UPDATE), Release(0, 2)] = ()
    buffers: Annotated[Buffers, Release(0, 2)] = b""

    def __post_init__(self) -> None:
        if not math.isfinite(self.loss):
            raise ValueError("the loss is not finite")
        if len(self.pieces) != -(-self.size // PIECE_BYTES):
            raise ValueError("the piece count does not fit the size")

    @cached_property
    def claim(self) -> tuple[bytes, int]:
        """A chain holds at most one update for each claim."""
        return self.author, self.slot

    @cached_property
    def claimed(self) -> int:
        """The samples that its receipt is for."""
        return len(claimed_samples(self.receipt))

    def state_of(self, stage: int) -> bytes | None:
        """The checksum of that stage's weights, or of the whole model's, if its author holds them."""
        if stage == self.stage:
            return self.state
        return self.stage_states[stage - 1] if 0 < stage <= len(self.stage_states) else None

    def carries(self, payload: bytes) -> bool:
        return len(payload) == self.size and piece_hashes(payload) == self.pieces


class Seal(Signed, frozen=True, tag="seal/1"):
    """The updates that make up one round. Round 1's parent is the run id."""

    parent: Hash
    updates: Annotated[tuple[Hash, ...], Meta(min_length=1, max_length=MAX_UPDATES_PER_SEAL)]
    author: Key = NOBODY
    signature: Signature = b""

    def __post_init__(self) -> None:
        if list(self.updates) != sorted(set(self.updates)):
            raise ValueError("the update ids are not sorted and distinct")

    @cached_property
    def id(self) -> bytes:
        """Leaves the signer out, so that equal seals are one seal. A seal must therefore gain no field."""
        return digest(pack([self.__struct_config__.tag, self.parent, self.updates]))


class Totals(Struct, frozen=True):
    """Sums over a chain. Chains are ordered by weight, then updates; tokens are self-reported."""

    weight: Count = 0
    updates: Count = 0
    tokens: Count = 0


class PastSeal(Struct, frozen=True):
    id: Hash
    claims: Annotated[tuple[tuple[Key, Round], ...], Meta(max_length=MAX_UPDATES_PER_SEAL)]


class Credit(Struct, frozen=True):
    author: Key
    tokens: Count  # self-reported, up to the run's cap for each update
    updates: Count
    last_round: Round
    forfeited: Count = 0  # tokens, once audits have found against the author


class Checkpoint(Record, frozen=True, tag="checkpoint/1"):
    """All it takes to follow a chain from one seal on. Every healthy replica writes the same bytes."""

    run: Hash
    round: Round
    totals: Totals
    weights: Hash  # blob
    recent: Annotated[tuple[PastSeal, ...], Meta(min_length=1, max_length=MAX_STALENESS)]  # oldest first
    credits: Annotated[tuple[Credit, ...], Meta(max_length=MAX_CREDITED)] = ()  # by author
    standing: Standing = Standing()
    deal: Annotated[Deal, Release(0, 2)] = Deal()
    stage: Annotated[StageNumber, Release(0, 2)] = 0  # whose weights these are

    @property
    def seal(self) -> bytes:
        return self.recent[-1].id
