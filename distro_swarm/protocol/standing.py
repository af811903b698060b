"""The host's orders and the peers' findings, and the state that they add up to in a chain."""

from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from .codec import Count, Hash, Key, Record, Struct
from .identity import NOBODY, Signature, Signed
from .limits import MAX_BARRED, MAX_FINDINGS, MAX_INVITATIONS, MAX_ROUNDS

Round = Annotated[int, Meta(ge=0, le=MAX_ROUNDS)]
Offence = Literal["useless", "copied", "unassigned", "corrupt"]
Reason = Literal["useless", "copied", "unassigned", "corrupt", "revoked"]
OrderKind = Literal["pause", "resume", "extend", "end", "revoke"]

REASONS: dict[str, str] = {
    "useless": "its updates do not lower the loss",
    "copied": "its updates are copies of another peer's",
    "unassigned": "its updates do not come from the samples that it claims",
    "corrupt": "its weights stay different from the others'",
    "revoked": "the host revoked it",
}


class Order(Signed, frozen=True, tag="order/1"):
    """Signed by the run's key. It takes effect in the first round with an update that carries it."""

    run: Hash
    sequence: Count  # from 1, and applied in that order
    kind: OrderKind
    rounds: Round = 0  # extend: the new last round
    target: Key | None = None  # revoke: an identity, or an invitation's key
    author: Key = NOBODY
    signature: Signature = b""


class Finding(Struct, frozen=True):
    accused: Key
    offence: Offence


class Accusation(Struct, frozen=True):
    accuser: Key
    finding: Finding
    round: Round


class Bar(Struct, frozen=True):
    key: Key
    reason: Reason
    round: Round

    def describe(self) -> str:
        verb = "removed" if self.reason == "revoked" else "excluded by its peers' audits"
        return f"was {verb} in round {self.round:,}: {REASONS[self.reason]}"


class Standing(Record, frozen=True, tag="standing/1"):
    """Blocks share one until something in it changes."""

    rounds: Round | None = None  # the last round, once an order has changed it
    paused: bool = False
    orders: Count = 0  # how many have been applied
    members: Annotated[
        tuple[tuple[Key, Key], ...], Meta(max_length=2 * MAX_INVITATIONS)
    ] = ()  # invitation, holder
    bars: Annotated[tuple[Bar, ...], Meta(max_length=MAX_BARRED)] = ()
    accusations: Annotated[tuple[Accusation, ...], Meta(max_length=MAX_FINDINGS)] = ()  # oldest first

    @cached_property
    def holder_of(self) -> dict[bytes, bytes]:
        return dict(self.members)

    @cached_property
    def holders(self) -> frozenset[bytes]:
        return frozenset(self.holder_of.values())

    @cached_property
    def bar_on(self) -> dict[bytes, Bar]:
        return {bar.key: bar for bar in self.bars}


class Evidence(NamedTuple):
    """An update that has landed, as an auditor sees it."""

    author: bytes
    slot: int
    tokens: int
    payload: bytes
    arrived: float  # by the auditor's clock
