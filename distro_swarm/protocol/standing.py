"""The host's orders and the peers' findings, and the state that they add up to in a chain."""

from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta

from .changes import Reschedule, Rollback, Schedule, Settings, Successor
from .changes import Round as Round
from .codec import Count, Hash, Key, Record, Struct
from .data import DataSource, Sources
from .identity import NOBODY, Signature, Signed
from .limits import MAX_APPROVALS, MAX_BARRED, MAX_BUFFER_BYTES, MAX_FINDINGS, MAX_INVITATIONS, MAX_MEMBERS
from .release import Release
from .work import Approval, Member

Offence = Literal["useless", "copied", "unassigned", "corrupt"]
Reason = Literal["useless", "copied", "unassigned", "corrupt", "revoked"]
Buffers = Annotated[bytes, Meta(max_length=MAX_BUFFER_BYTES)]  # those that a script's training has changed
FIRST_ORDER_KINDS = ("pause", "resume", "extend", "end", "revoke")
OrderKind = Literal["pause", "resume", "extend", "end", "revoke", "set", "rollback", "add-data", "successor"]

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
    settings: Annotated[Settings | None, Release(0, 2)] = None
    reschedule: Annotated[Reschedule | None, Release(0, 2)] = None  # with set or extend
    rollback: Annotated[Rollback | None, Release(0, 2)] = None
    source: Annotated[DataSource | None, Release(0, 2)] = None  # it replaces any of that name
    successor: Annotated[Successor | None, Release(0, 2)] = None

    def own_release(self) -> Release:
        added = super().own_release()
        return added if self.kind in FIRST_ORDER_KINDS else max(added, Release(0, 2))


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
    settings: Annotated[Settings, Release(0, 2)] = Settings()
    schedule: Annotated[Schedule, Release(0, 2)] = Schedule()
    sources: Annotated[Sources, Release(0, 2)] = ()  # that orders have added or replaced
    rollback: Annotated[Rollback | None, Release(0, 2)] = None  # the last one
    rolled_back_at: Annotated[Round, Release(0, 2)] = 0
    checkpoint_due: Annotated[Round, Release(0, 2)] = 0  # the last round for which an order asked for one
    # In a run that admits by work, like the next:
    workers: Annotated[tuple[Member, ...], Meta(max_length=MAX_MEMBERS), Release(0, 2)] = ()
    approvals: Annotated[tuple[Approval, ...], Meta(max_length=MAX_APPROVALS), Release(0, 2)] = ()
    buffers: Annotated[Buffers, Release(0, 2)] = b""  # the latest that an update has carried

    @cached_property
    def worker_by_key(self) -> dict[bytes, Member]:
        return {one.key: one for one in self.workers}

    @cached_property
    def total_weight(self) -> int:
        return sum(one.weight for one in self.workers)

    @cached_property
    def holder_of(self) -> dict[bytes, bytes]:
        return dict(self.members)

    @cached_property
    def holders(self) -> frozenset[bytes]:
        return frozenset(self.holder_of.values())

    @cached_property
    def bar_on(self) -> dict[bytes, Bar]:
        return {bar.key: bar for bar in self.bars}
