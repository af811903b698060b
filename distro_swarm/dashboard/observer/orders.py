"""What the host's orders have done to a run, and what they will do once an update carries them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...core.view import View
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


def plan_of(view: View) -> Plan:
    head, rules, pending = view.head, view.manifest.rules, view.pending_orders
    extensions = (order.rounds for order in pending if order.kind == "extend")
    rounds = max([last_round(head.standing, rules), *extensions])
    # A standing keeps only the last round, which does not show an end that followed an extension.
    known = (*view.orders, *(order for update in head.updates for order in update.orders))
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
    if (after.settings, after.schedule.shape) != (before.settings, before.schedule.shape):
        yield "run_changed"
    if after.rolled_back_at != before.rolled_back_at:
        yield "run_rolled_back"
    if any(one.parts[-1].number == 0 and one not in before.sources for one in after.sources):
        yield "data_added"
    if after.paused != before.paused:
        yield "run_paused" if after.paused else "run_resumed"


def barred(view: View) -> dict[bytes, PeerState]:
    """Nodes turn a revoked peer away as soon as they hear the order, so that counts before it lands."""
    standing = after_orders(view.head.standing, view.pending_orders, view.head.round + 1, view.manifest.rules)
    return {bar.key: "revoked" if bar.reason == "revoked" else "excluded" for bar in standing.bars}
