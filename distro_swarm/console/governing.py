"""The host's commands over a run: who may take part, and how long it goes on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..ledger.changes import in_force
from ..ledger.standing import after_orders, last_round
from ..protocol.admission import Invitation, Token
from ..protocol.changes import Reschedule
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import key_of
from ..protocol.limits import MAX_ROUNDS
from ..protocol.standing import Order, OrderKind
from ..store.home import open_home
from ..store.issuer import Issuer, issued_invitations, issued_orders, not_applied, verdicts

POLL_SECONDS = 0.1
WAITED_ROUNDS = 3  # the batch in progress, the one that carries the order, and its seal


@contextmanager
def issuing(folder: Path, *, to_change: bool = False) -> Iterator[Issuer]:
    with open_home(folder, writing=False) as home:
        issuer = Issuer(home)
        if to_change and not issuer.manifest.can_change:
            raise UserError(
                f"This run was founded by {issuer.manifest.release}, which has no such order.",
                "Export its weights, and start a new run from them with [model] weights.",
            )
        with issuer.lock:
            yield issuer


def _live(issuer: Issuer, name: str) -> list[Invitation]:
    revoked = {order.target for order in issuer.waiting_orders()} | issuer.head().standing.bar_on.keys()
    live = (one for one in issued_invitations(issuer.home) if one.key not in revoked)
    return [one for one in live if one.name.casefold() == name.strip().casefold()]


def invite(folder: Path, name: str) -> Token:
    with issuing(folder) as issuer:
        if not issuer.manifest.rules.has_invitations:
            raise UserError(
                "This run is open: its address is all that anyone needs.",
                "For invitations, start a run from `distro-bootstrap init --invite-only`.",
            )
        if not name.strip():
            raise UserError("An invitation needs a name.", "Give one that you can revoke it by.")
        if _live(issuer, name):
            raise UserError(
                f"{name!r} has an invitation already.", "Use another name, or revoke that one first."
            )
        return issuer.invite(name.strip())


def revoke(folder: Path, name: str) -> Order:
    with issuing(folder) as issuer:
        targets = [invitation.key for invitation in _live(issuer, name)]
        with suppress(FormatError):
            targets.append(key_of(name.strip()))
        if not targets:
            raise UserError(
                f"{name!r} has no invitation that is still valid, and is not a peer id.",
                "Give the name that you invited, or a peer id from the dashboard.",
            )
        return issuer.order("revoke", target=targets[0])


def steer(folder: Path, kind: OrderKind, more_rounds: int = 0) -> Order:
    """Judged as if the orders that are still on their way had landed."""
    with issuing(folder) as issuer:
        head, rules = issuer.head(), issuer.manifest.rules
        standing = after_orders(head.standing, issuer.waiting_orders(), head.round, rules)
        last = last_round(standing, rules)
        if kind == "extend":
            smoothly = Reschedule() if issuer.manifest.can_change else None
            if last + more_rounds > MAX_ROUNDS:
                raise UserError(f"A run has at most {MAX_ROUNDS:,} rounds.", "Add fewer.")
            return issuer.order(kind, rounds=last + more_rounds, reschedule=smoothly)
        if head.round >= last:
            raise UserError(
                "The run is over, or has been told to end.", "`distro-bootstrap extend N` reopens it."
            )
        if kind != "end" and standing.paused == (kind == "pause"):
            raise UserError(
                f"The run is {'already' if standing.paused else 'not'} paused, as of round {head.round:,}.",
                "Nothing was changed. If the run is further on, let `distro-bootstrap host` catch up first.",
            )
        return issuer.order(kind)


def await_order(folder: Path, order: Order, seconds: float | None) -> tuple[int | None, str]:
    """The round in which it took effect, or why it has not yet. Raises `UserError` if it never will."""
    with open_home(folder, writing=False) as home:
        issuer = Issuer(home)
        rules = issuer.manifest.rules
        if seconds is None:
            current = in_force(issuer.head().standing, rules)
            seconds = WAITED_ROUNDS * (current.round_seconds + current.grace_seconds)
        deadline = time.monotonic() + seconds
        while True:
            orders = issued_orders(home, after=order.sequence - 1)
            if (verdict := verdicts(orders, head := issuer.head(), rules).get(order)) is not None:
                if verdict:
                    since = (
                        one for one in head.ancestry(head.round) if one.standing.orders >= order.sequence
                    )
                    return min((block.round for block in since), default=None), ""
                raise not_applied(order)
            if not home.has_node:
                return None, "no node is running in this home. Start one with `distro-bootstrap host`"
            if time.monotonic() >= deadline:
                return None, "no peer has trained a round with it. Keep the bootstrap running"
            time.sleep(POLL_SECONDS)
