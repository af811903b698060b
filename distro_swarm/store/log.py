"""The log: the head chain's seals, updates and payloads, and the checkpoints on it, in one SQLite file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..ledger.chain import Block, block_at
from ..ledger.tree import Switch, window
from ..protocol.codec import Record
from ..protocol.errors import FormatError
from ..protocol.limits import HOME_VERSION, MAX_SEALS_PER_MESSAGE, MAX_UPDATES_PER_SEAL
from ..protocol.manifest import Rules
from ..protocol.records import Checkpoint, Seal, Totals, Update, split_payload
from ..protocol.standing import Standing
from .checkpoints import CheckpointFiles
from .database import Database

R = TypeVar("R", bound=Record)

_SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE seals (
    round INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE, body BLOB NOT NULL,
    weight INTEGER NOT NULL, updates INTEGER NOT NULL, tokens INTEGER NOT NULL);
-- round is NULL until the update is in the head chain
CREATE TABLE updates (id BLOB PRIMARY KEY, round INTEGER, body BLOB NOT NULL);
CREATE INDEX updates_by_round ON updates (round);
CREATE TABLE pieces (
    owner BLOB NOT NULL REFERENCES updates ON DELETE CASCADE, position INTEGER NOT NULL,
    hash BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (owner, position));
CREATE INDEX pieces_by_hash ON pieces (hash);
CREATE TABLE standings (round INTEGER PRIMARY KEY, body BLOB NOT NULL); -- only where it changed
CREATE TABLE checkpoints (
    id BLOB PRIMARY KEY, round INTEGER NOT NULL, body BLOB NOT NULL, whole INTEGER NOT NULL);
"""


class LogDamaged(Exception):
    """Not a `FormatError`, which would be blamed on whichever neighbour asked."""


def _decode(kind: type[R], body: object) -> R:
    if not isinstance(body, bytes):
        raise LogDamaged("a record is missing")
    try:
        return kind.decode(body)
    except FormatError as error:
        raise LogDamaged(str(error)) from None


@dataclass(frozen=True)
class Kept:
    checkpoint: Checkpoint
    whole: bool  # its weights are all on this disk


class Log(Database):
    """Every change is one transaction, so a crash leaves a valid chain."""

    def __init__(self, path: Path | str, copies: CheckpointFiles | None = None) -> None:
        self._copies = copies
        settings = "PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 16777216;"
        try:
            super().__init__(path, "the log", HOME_VERSION, _SCHEMA, settings)
        except UnicodeDecodeError:  # SQLite's own message quotes the damage
            raise LogDamaged("its schema is malformed") from None

    def refresh(self) -> None:
        """For a reader, since the node may have moved the root."""
        body = self.fact("root")
        self._root = _decode(Checkpoint, body) if body else None

    def _one(self, query: str, *arguments: object) -> object:
        row = self._db.execute(query, arguments).fetchone()
        return row[0] if row else None

    def _bytes(self, query: str, *arguments: object) -> bytes | None:
        value = self._one(query, *arguments)
        return value if isinstance(value, bytes) else None

    @contextmanager
    def synced(self) -> Iterator[None]:
        """Changes made inside, and all before them, last through a power cut. Others may be rolled back."""
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
        try:
            yield
        finally:
            self._db.executescript("PRAGMA synchronous = NORMAL; PRAGMA fullfsync = OFF;")

    def fact(self, name: str) -> bytes | None:
        return self._bytes("SELECT value FROM facts WHERE name = ?", name)

    def set_fact(self, name: str, value: bytes) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))

    @property
    def root(self) -> Checkpoint:
        """Where the log starts; it holds the seals after this."""
        assert self._root is not None, "the log has not been started"
        return self._root

    def start(self, genesis: Checkpoint) -> None:
        if self._root is None:
            self._set_root(genesis)

    def _set_root(self, root: Checkpoint) -> None:
        self.set_fact("root", root.encode())
        self._root = root

    @property
    def last_round(self) -> int:
        last = self._one("SELECT max(round) FROM seals")
        return last if isinstance(last, int) else self.root.round

    @property
    def size(self) -> int:
        used: int = self._db.execute(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()[0]
        return used

    def round_of(self, seal: bytes) -> int | None:
        if seal == self.root.seal:
            return self.root.round
        found = self._one("SELECT round FROM seals WHERE id = ?", seal)
        return found if isinstance(found, int) else None

    def put_update(self, update: Update, payload: bytes) -> None:
        with self.transaction():
            added = self._db.execute(
                "INSERT OR IGNORE INTO updates VALUES (?, NULL, ?)", (update.id, update.encode())
            ).rowcount
            if added:
                pieces = enumerate(zip(update.pieces, split_payload(payload), strict=True))
                self._db.executemany(
                    "INSERT INTO pieces VALUES (?, ?, ?, ?)",
                    [(update.id, at, *piece) for at, piece in pieces],
                )

    def discard_pending(self, ids: Iterable[bytes]) -> None:
        with self.transaction():
            self._db.executemany(
                "DELETE FROM updates WHERE id = ? AND round IS NULL", [(id_,) for id_ in ids]
            )

    def pending(self) -> list[Update]:
        return [
            _decode(Update, body)
            for (body,) in self._db.execute("SELECT body FROM updates WHERE round IS NULL")
        ]

    def update_bytes(self, id_: bytes) -> bytes | None:
        return self._bytes("SELECT body FROM updates WHERE id = ?", id_)

    def piece(self, hash_: bytes) -> bytes | None:
        return self._bytes("SELECT body FROM pieces WHERE hash = ?", hash_)

    def sole_piece(self, update: bytes) -> bytes:
        """The payload, if it is one piece."""
        query = (
            "SELECT body FROM pieces WHERE owner = ?1 AND (SELECT count(*) FROM pieces WHERE owner = ?1) = 1"
        )
        return self._bytes(query, update) or b""

    def payload(self, update: Update) -> bytes:
        rows = self._db.execute("SELECT body FROM pieces WHERE owner = ? ORDER BY position", (update.id,))
        payload = b"".join(body for (body,) in rows)
        if not update.carries(payload):
            raise LogDamaged(f"the payload of update {update.id.hex()[:12]} is damaged")
        return payload

    def read(self, round_: int) -> tuple[Seal, list[Update]]:
        body = self._bytes("SELECT body FROM seals WHERE round = ?", round_)
        if body is None:
            raise LogDamaged(f"round {round_} is missing")
        rows = self._db.execute("SELECT body FROM updates WHERE round = ? ORDER BY id", (round_,))
        seal, updates = _decode(Seal, body), [_decode(Update, update) for (update,) in rows]
        if seal.updates != tuple(update.id for update in updates) or self.round_of(seal.id) != round_:
            raise LogDamaged(f"round {round_} does not match its seal")
        return seal, updates

    def seals_after(self, round_: int) -> list[Seal]:
        """As many as fit one message."""
        seals, ids = [], 0
        query = "SELECT body FROM seals WHERE round > ? ORDER BY round LIMIT ?"
        for (body,) in self._db.execute(query, (round_, MAX_SEALS_PER_MESSAGE)).fetchall():
            seals.append(_decode(Seal, body))
            ids += len(seals[-1].updates)
            if ids >= MAX_UPDATES_PER_SEAL:
                break
        return seals

    def standing_at(self, round_: int) -> Standing:
        body = self._bytes("SELECT body FROM standings WHERE round <= ? ORDER BY round DESC", round_)
        return _decode(Standing, body) if body else self.root.standing

    def recent_chain(self, rules: Rules) -> list[Block]:
        """The blocks that a ledger starts from, oldest first."""
        after = max(self.root.round, self.last_round - window(rules) - rules.staleness)
        chain = [block_at(self.root)] if after == self.root.round else []
        changes = dict(self._db.execute("SELECT round, body FROM standings WHERE round > ?", (after,)))
        standing = self.standing_at(after)
        query = "SELECT round, weight, updates, tokens FROM seals WHERE round > ? ORDER BY round"
        for round_, *totals in self._db.execute(query, (after,)).fetchall():
            if not all(isinstance(value, int) for value in (round_, *totals)):
                raise LogDamaged("a round's totals are not numbers")
            seal, updates = self.read(round_)
            claims = frozenset(update.claim for update in updates)
            parent = chain[-1] if chain else None
            standing = _decode(Standing, changes[round_]) if round_ in changes else standing
            chain.append(
                Block(seal.id, round_, parent, Totals(*totals), claims, seal, tuple(updates), None, standing)
            )
        return chain[-window(rules) :]

    def follow(self, switch: Switch, held: Iterable[bytes]) -> None:
        """`held` names the updates that the ledger may still use, whose payloads must stay."""
        with self.transaction():
            start = switch.start
            if self.round_of(start.id) is None:
                assert start.origin is not None
                self._drop_until(self.last_round + 1, held)
                self._set_root(start.origin)
            elif start.round < self.last_round:
                self._db.execute("DELETE FROM seals WHERE round > ?", (start.round,))
                self._db.execute("DELETE FROM standings WHERE round > ?", (start.round,))
                self._db.execute("UPDATE updates SET round = NULL WHERE round > ?", (start.round,))
            for block in switch.added:
                assert block.seal is not None
                if block.parent is None or block.standing is not block.parent.standing:
                    self._db.execute(
                        "INSERT INTO standings VALUES (?, ?)", (block.round, block.standing.encode())
                    )
                totals = block.totals
                self._db.execute(
                    "INSERT INTO seals VALUES (?, ?, ?, ?, ?, ?)",
                    (
                        block.round,
                        block.id,
                        block.seal.encode(),
                        totals.weight,
                        totals.updates,
                        totals.tokens,
                    ),
                )
                self._db.executemany(
                    "UPDATE updates SET round = ? WHERE id = ?",
                    [(block.round, id_) for id_ in block.seal.updates],
                )

    def _drop_until(self, round_: int, held: Iterable[bytes]) -> None:
        """That round's own updates stay, since the ledger's oldest block still names them."""
        self._db.executemany(
            "UPDATE updates SET round = NULL WHERE id = ? AND round < ?", [(id_, round_) for id_ in held]
        )
        self._db.execute("DELETE FROM seals WHERE round <= ?", (round_,))
        self._db.execute("DELETE FROM standings WHERE round <= ?", (round_,))
        self._db.execute("DELETE FROM updates WHERE round < ?", (round_,))

    def trim(self, root: Checkpoint, held: Iterable[bytes]) -> None:
        """Makes the log start at `root`, a checkpoint on it."""
        with self.transaction():
            self._drop_until(root.round, held)
            self._set_root(root)

    def checkpoints(self) -> list[Kept]:
        """Oldest first. Some may be left from a chain that has since been undone."""
        rows = self._db.execute("SELECT body, whole FROM checkpoints ORDER BY round, id")
        return [Kept(_decode(Checkpoint, body), bool(whole)) for body, whole in rows]

    def checkpoint_bytes(self, id_: bytes) -> bytes | None:
        return self._bytes("SELECT body FROM checkpoints WHERE id = ?", id_)

    def put_checkpoint(self, kept: Kept) -> None:
        checkpoint = kept.checkpoint
        if self._copies:
            self._copies.put(checkpoint)
        self._db.execute(
            "REPLACE INTO checkpoints VALUES (?, ?, ?, ?)",
            (checkpoint.id, checkpoint.round, checkpoint.encode(), kept.whole),
        )

    def delete_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._copies:
            self._copies.delete(checkpoint)
        self._db.execute("DELETE FROM checkpoints WHERE id = ?", (checkpoint.id,))
