"""What the host's orders have done to a run, and what they will do once an update carries them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...core.core import Core
from ...ledger.standing import after_orders, goes_on, last_round
from ...protocol.manifest import Rules
from ...protocol.standing import OrderKind, Standing
from ..stats import EventKind, PeerState


@dataclass(frozen=True)
class Plan:
    rounds: int  # the last, counting an extension that has yet to take effect
    planned: int  # likewise, had the host not ended the run
    ended: bool
    goes_on: bool  # a trainer that came now would train
    pending: list[OrderKind]


def plan_of(core: Core) -> Plan:
    head, rules = core.ledger.head, core.manifest.rules
    pending = core.orders.unapplied(head.standing)
    extensions = (order.rounds for order in pending if order.kind == "extend")
    rounds = max([last_round(head.standing, rules), *extensions])
    # A standing keeps only the last round, which does not show an end that followed an extension.
    known = (*core.orders.message.orders, *(order for update in head.updates for order in update.orders))
    applied = [order for order in known if order.sequence <= head.standing.orders and order.kind == "extend"]
    planned = max(applied, key=lambda order: order.sequence).rounds if applied else rules.rounds
    ended = head.round >= rounds and rounds < planned
    return Plan(
        rounds,
        planned if ended else rounds,
        ended,
        goes_on(head.standing, pending, head.round + 1, rules),
        [order.kind for order in pending],
    )


def changes(before: Standing, after: Standing, rules: Rules) -> Iterator[EventKind]:
    if last_round(after, rules) < last_round(before, rules):
        yield "run_ended"
        return
    if last_round(after, rules) > last_round(before, rules):
        yield "run_extended"
    if after.paused != before.paused:
        yield "run_paused" if after.paused else "run_resumed"


def barred(core: Core) -> dict[bytes, PeerState]:
    """Nodes turn a revoked peer away as soon as they hear the order, so that counts before it lands."""
    head = core.ledger.head
    pending = core.orders.unapplied(head.standing)
    standing = after_orders(head.standing, pending, head.round + 1, core.manifest.rules)
    return {bar.key: "revoked" if bar.reason == "revoked" else "excluded" for bar in standing.bars}
