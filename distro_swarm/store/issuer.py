"""A founder's invitations and orders. They are issued beside a running node, under their own lock."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

import filelock
from msgspec.structs import replace

from ..ledger.chain import Block
from ..ledger.standing import after_orders, is_in_effect
from ..protocol.admission import Invitation, Token
from ..protocol.codec import Record
from ..protocol.data import DataSource
from ..protocol.errors import FormatError, UserError
from ..protocol.limits import MAX_INVITATIONS
from ..protocol.manifest import Rules
from ..protocol.messages import Orders, decode_message
from ..protocol.standing import Order, OrderKind, Standing
from .catalogs import data_blobs
from .files import make_folder, write_atomically
from .home import Home
from .log import Log

R = TypeVar("R", Order, Invitation)


def _read_all(home: Home, folder: str, kind: type[R], otherwise: str, after: str = "") -> list[R]:
    assert home.manifest is not None
    records = []
    for path in sorted((home.folder / folder).glob("[!.]*.bin")):
        try:
            if path.stem > after:
                records.append(record := kind.decode(path.read_bytes()))
                if record.run != home.manifest.id or not record.is_authentic:
                    raise FormatError("it is not signed for this run")
        except FormatError:
            raise UserError(
                f"{path} is damaged.", f"Restore it from a backup, or move it away{otherwise}."
            ) from None
    return records


def issued_orders(home: Home, after: int = 0) -> list[Order]:
    otherwise = " and, if the run does not show that order yet, give it again"
    return _read_all(home, "orders", Order, otherwise, f"{after:012}")


def issued_invitations(home: Home) -> list[Invitation]:
    return _read_all(home, "invitations", Invitation, "; its holder can then be revoked only by peer id")


def heard_orders(log: Log) -> tuple[Order, ...]:
    """Those that the node has passed on, whichever home signed them."""
    with suppress(FormatError):  # neighbours have them too
        if isinstance(stored := decode_message(log.fact("orders") or b""), Orders):
            return stored.orders
    return ()


def verdicts(orders: Sequence[Order], head: Block, rules: Rules) -> dict[Order, bool]:
    """For each of a home's orders whose number the chain has reached: whether it took effect."""
    due = [order for order in orders if order.sequence <= head.standing.orders]
    return {order: is_in_effect(head.standing, due[at:], head.round, rules) for at, order in enumerate(due)}


def not_applied(order: Order) -> UserError:
    return UserError(
        f"Order {order.sequence} ({order.kind}) was not applied: the run has another order of that number, "
        "as happens after a home is restored from a backup.",
        "Give the order again.",
    )


class Issuer:
    def __init__(self, home: Home) -> None:
        if problem := home.run_key_problem():
            raise problem
        assert home.manifest is not None
        self.home, self.manifest = home, home.manifest
        self.lock = filelock.FileLock(home.folder / "office.lock")

    def head(self) -> Block:
        with self.home.log.transaction():
            self.home.log.refresh()
            return self.home.log.recent_chain(self.manifest.rules)[-1]

    def waiting_orders(self) -> list[Order]:
        """Those that the chain has yet to apply, with any that only the other nodes remembered."""
        applied = self.head().standing.orders
        orders = (*issued_orders(self.home, applied), *heard_orders(self.home.log))
        return list({order.sequence: order for order in orders if order.sequence > applied}.values())

    def planned(self) -> Standing:
        """As it will be once the waiting orders have landed."""
        head = self.head()
        return after_orders(head.standing, self.waiting_orders(), head.round + 1, self.manifest.rules)

    def _store(self, folder: str, name: str, record: Record) -> None:
        make_folder(self.home.folder / folder)
        write_atomically(self.home.folder / folder / f"{name}.bin", record.encode())

    def invite(self, name: str) -> Token:
        """The token's secret is not kept."""
        if len(issued_invitations(self.home)) >= MAX_INVITATIONS:
            raise UserError(
                f"A run has at most {MAX_INVITATIONS:,} invitations.",
                "Export its weights, and start a new run from them with [model] weights.",
            )
        token = Token.issue(self.manifest, self.home.run_key(), name, secrets.token_bytes(32))
        self._store("invitations", token.invitation.key.hex(), token.invitation)
        return token

    def order_data(self, source: DataSource) -> Order:
        blobs = self.home.blobs
        blobs.sync()  # this is the only copy
        if not all(map(blobs.has, data_blobs(blobs, [replace(source, parts=source.parts[-1:])]))):
            raise UserError(
                "A node started in this home meanwhile, and cleared the new data away.", "Try again."
            )
        return self.order("add-data", source=source)

    def order(self, kind: OrderKind, rounds: int = 0, target: bytes | None = None, **changes: Any) -> Order:
        own = {one.sequence for one in issued_orders(self.home)}
        others = {one.sequence for one in heard_orders(self.home.log)} - own
        last = max([self.head().standing.orders, *others])
        sequence = next(at for at in count(last + 1) if at not in own)  # a gap would hold up all later ones
        order = self.home.run_key().sign(Order(self.manifest.id, sequence, kind, rounds, target, **changes))
        self._store("orders", f"{sequence:012}", order)
        return order
