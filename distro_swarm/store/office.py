"""A founder's invitations and orders. They are issued beside a running node, under their own lock."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import filelock

from ..ledger.chain import Block
from ..protocol.admission import Invitation, Token
from ..protocol.codec import Record
from ..protocol.errors import FormatError, UserError
from ..protocol.limits import MAX_INVITATIONS
from ..protocol.standing import Order, OrderKind
from .files import write_atomically
from .home import Home

R = TypeVar("R", bound=Record)


def _read_all(home: Home, folder: str, kind: type[R], after: str = "") -> list[R]:
    records = []
    for path in sorted((home.folder / folder).glob("*.bin")):
        try:
            if path.stem > after:
                records.append(kind.decode(path.read_bytes()))
        except FormatError:
            raise UserError(f"{path} is damaged.", "Restore it from a backup, or move it away.") from None
    return records


def issued_orders(home: Home, after: int = 0) -> list[Order]:
    return _read_all(home, "orders", Order, f"{after:012}")


def issued_invitations(home: Home) -> list[Invitation]:
    return _read_all(home, "invitations", Invitation)


class Office:
    def __init__(self, home: Home) -> None:
        if home.manifest is None or not home.is_founder:
            raise UserError(
                f"{home.folder} does not hold this run's key.",
                "Use --home with the folder that first hosted it.",
            )
        self._home, self.manifest = home, home.manifest

    @contextmanager
    def locked(self) -> Iterator[None]:
        with filelock.FileLock(self._home.folder / "office.lock"):
            yield

    def head(self) -> Block:
        with self._home.log.transaction():
            self._home.log.refresh()
            return self._home.log.recent_chain(self.manifest.rules)[-1]

    def invitations(self) -> list[Invitation]:
        return issued_invitations(self._home)

    def orders(self) -> list[Order]:
        return issued_orders(self._home)

    def _store(self, folder: str, name: str, record: Record) -> None:
        (self._home.folder / folder).mkdir(exist_ok=True)
        write_atomically(self._home.folder / folder / f"{name}.bin", record.encode())

    def invite(self, name: str) -> Token:
        """The token's secret is not kept."""
        if len(self.invitations()) >= MAX_INVITATIONS:
            raise UserError(
                f"A run has at most {MAX_INVITATIONS:,} invitations.", "Start a new run from its weights."
            )
        token = Token.issue(self.manifest, self._home.run_key(), name, secrets.token_bytes(32))
        self._store("invitations", token.invitation.key.hex(), token.invitation)
        return token

    def order(self, kind: OrderKind, rounds: int = 0, target: bytes | None = None) -> Order:
        sequence = 1 + max([self.head().standing.orders, *(order.sequence for order in self.orders())])
        order = self._home.run_key().sign(Order(self.manifest.id, sequence, kind, rounds, target))
        self._store("orders", f"{sequence:012}", order)
        return order
