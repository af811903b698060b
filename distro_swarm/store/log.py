"""The log: the head chain's seals and updates, and the checkpoints on it, in one SQLite file.

A payload of one piece is stored with its record, as it travels. Longer ones are in `Payloads`.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..ledger.chain import Block, block_at
from ..ledger.changes import in_force
from ..ledger.tree import Switch, window
from ..protocol.codec import Record, digest
from ..protocol.errors import FormatError
from ..protocol.limits import HOME_VERSION, KIB, MAX_SEALS_PER_MESSAGE, MAX_UPDATES_PER_SEAL, PIECE_BYTES
from ..protocol.manifest import Rules
from ..protocol.records import Checkpoint, Seal, Totals, Update
from ..protocol.standing import Standing
from .checkpoints import CheckpointFiles
from .database import Database
from .files import sync_file, sync_folder
from .payloads import Payloads

R = TypeVar("R", bound=Record)

SWEPT_AT_ONCE = 64  # updates; deleting them all would hold up the node

_SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE seals (
    round INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE, body BLOB NOT NULL,
    weight INTEGER NOT NULL, updates INTEGER NOT NULL, tokens INTEGER NOT NULL);
-- round is NULL until the update is in the head chain. Rows from before the root wait to be swept.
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


def stored_bytes(payload_bytes: int) -> int:
    """The most disk that an update takes, with its record, its indexes and the unused ends of pages."""
    return payload_bytes + min(payload_bytes, 4 * KIB) + KIB + 40 * (payload_bytes // PIECE_BYTES)


def _bulk(payload_bytes: int, record_bytes: int) -> int:
    """A receipt or a script's buffers make a record long, and a standing may hold the buffers again."""
    return payload_bytes + 2 * max(0, record_bytes - KIB - 40 * (payload_bytes // PIECE_BYTES))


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


class StoredPayload(NamedTuple):
    """A payload that any thread can read, without the database."""

    update: Update
    inline: bytes
    payloads: Payloads

    def read(self) -> bytes:
        return self.checked(self.inline or self.payloads.read(self.update.id) or b"")

    @property
    def file(self) -> Path | None:
        return None if self.inline else self.payloads.file(self.update.id)

    def checked(self, payload: bytes) -> bytes:
        if not self.update.carries(payload):
            raise LogDamaged(f"the payload of update {self.update.id.hex()[:12]} is damaged")
        return payload


class Log(Database):
    """Every change is one transaction, so a crash leaves a valid chain. A node calls `recover` first."""

    def __init__(
        self, path: Path | str, copies: CheckpointFiles | None = None, payloads: Payloads | None = None
    ) -> None:
        self._path, self._copies, self._payloads = path, copies, payloads or Payloads()
        self._root: Checkpoint | None = None
        self._may_need_sweep = True
        self._pieces: dict[bytes, list[tuple[bytes, int]]] = {}  # by hash: updates, and the place in each
        self.updates = self.stored_bytes = 0  # on the disk, counting those that wait to be swept
        settings = "PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 16777216;"
        try:
            super().__init__(path, "the log", HOME_VERSION, _SCHEMA, settings, older=(1,))
        except UnicodeDecodeError:  # SQLite's own message quotes the damage
            raise LogDamaged("its schema is malformed") from None

    def recover(self) -> None:
        """Makes the records and the payloads' files agree. A crash loses those not yet written."""
        if self._one("PRAGMA user_version") == 1:
            self._move_payloads_out()
        filed, whole = self._payloads.ids(), self.last_whole_round()
        query = "SELECT length(pieces.body), length(updates.body) FROM pieces JOIN updates ON id = owner"
        sizes = [_bulk(*lengths) for lengths in self._db.execute(query)]
        with self.transaction():
            self._undo_after(whole)
            for id_, _, body in self._with_files():
                if id_ in filed:
                    filed.remove(id_)
                    self._index(update := _decode(Update, body))
                    sizes.append(_bulk(update.size, len(body)))
                else:
                    self._db.execute("DELETE FROM updates WHERE id = ?", (id_,))
        for id_ in filed:
            self._payloads.delete(id_)
        self.updates, self.stored_bytes = len(sizes), sum(map(stored_bytes, sizes))

    def in_whole_updates(self, count: int, payload_bytes: int) -> int:
        """How many updates with whole payloads take as much disk as so many of those that are here."""
        if not self.updates:
            return count
        return -(-count * self.stored_bytes // (self.updates * stored_bytes(payload_bytes)))

    def _move_payloads_out(self) -> None:
        """Version 1 kept every piece in the database. An interrupted move is done again."""
        query = "SELECT body FROM updates WHERE id IN (SELECT owner FROM pieces WHERE position = 1)"
        for (body,) in self._db.execute(query).fetchall():
            update = _decode(Update, body)
            self._payloads.put(update.id, self._inline(update.id))
        self._payloads.sync()
        self._db.executescript(
            "BEGIN; DELETE FROM pieces WHERE owner IN (SELECT owner FROM pieces WHERE position = 1);"
            f"PRAGMA user_version = {HOME_VERSION}; COMMIT; VACUUM;"
        )

    def _with_files(self) -> list[tuple[bytes, int | None, bytes]]:
        query = "SELECT id, round, body FROM updates WHERE id NOT IN (SELECT owner FROM pieces)"
        return self._db.execute(query).fetchall()

    def last_whole_round(self) -> int:
        """The last before one that lacks a payload."""
        rows, filed, first = self._with_files(), self._payloads.ids(), self._root.round if self._root else 0
        lacking = (at for id_, at, _ in rows if at is not None and at > first and id_ not in filed)
        return min(lacking, default=self.last_round + 1 if self._root else 1) - 1

    def sync(self) -> None:
        """Makes all changes so far last through a power cut. It is slow, so any thread may call it."""
        self._payloads.sync()
        if isinstance(self._path, Path):
            sync_file(Path(f"{self._path}-wal"))
            sync_folder(self._path.parent)

    def refresh(self) -> None:
        """For a reader, since the node may have moved the root."""
        body = self.fact("root")
        if not (body and self._root and digest(body) == self._root.id):
            self._root = _decode(Checkpoint, body) if body else None

    def close(self) -> None:
        with suppress(OSError):  # the next start takes out what could not be written
            self._payloads.sync()
        super().close()

    def _one(self, query: str, *arguments: object) -> object:
        row = self._db.execute(query, arguments).fetchone()
        return row[0] if row else None

    def _bytes(self, query: str, *arguments: object) -> bytes | None:
        value = self._one(query, *arguments)
        return value if isinstance(value, bytes) else None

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
        return max(last, self.root.round) if isinstance(last, int) else self.root.round

    def round_of(self, seal: bytes) -> int | None:
        if seal == self.root.seal:
            return self.root.round
        found = self._one("SELECT round FROM seals WHERE id = ?", seal)
        return found if isinstance(found, int) and found > self.root.round else None

    def put_update(self, update: Update, payload: bytes) -> None:
        with self.transaction():
            query = "INSERT OR IGNORE INTO updates VALUES (?, NULL, ?)"
            if not self._db.execute(query, (update.id, update.encode())).rowcount:
                self._spare([update.id], self.root.round)
                return
            if len(update.pieces) == 1:
                query = "INSERT INTO pieces VALUES (?, 0, ?, ?)"
                self._db.execute(query, (update.id, update.pieces[0], payload))
            else:
                self._payloads.put(update.id, payload)
                self._index(update)
        self.updates += 1
        self.stored_bytes += stored_bytes(_bulk(update.size, len(update.encode())))

    def _index(self, update: Update) -> None:
        for position, piece in enumerate(update.pieces):
            self._pieces.setdefault(piece, []).append((update.id, position))

    def _delete(self, rows: Iterable[tuple[bytes, bytes]]) -> None:
        for id_, body in rows:
            self._db.execute("DELETE FROM updates WHERE id = ?", (id_,))
            update = _decode(Update, body)
            self.updates -= 1
            self.stored_bytes -= stored_bytes(_bulk(update.size, len(update.encode())))
            if len(pieces := update.pieces) > 1:
                self._payloads.delete(id_)
                for position, piece in enumerate(pieces):
                    self._pieces[piece].remove((id_, position))
                    if not self._pieces[piece]:
                        del self._pieces[piece]

    def discard_pending(self, ids: Iterable[bytes]) -> None:
        query = "SELECT id, body FROM updates WHERE id = ? AND round IS NULL"
        with self.transaction():
            self._delete([row for id_ in ids for row in self._db.execute(query, (id_,))])

    def sweep(self) -> bool:
        """Deletes some of what is from before the root. Returns whether there may be more."""
        if not self._may_need_sweep:
            return False
        limits = self.root.round, SWEPT_AT_ONCE
        with self.transaction():
            rows = self._db.execute("SELECT id, body FROM updates WHERE round < ? LIMIT ?", limits).fetchall()
            self._delete(rows)
            query = "DELETE FROM seals WHERE round IN (SELECT round FROM seals WHERE round <= ? LIMIT ?)"
            self._may_need_sweep = SWEPT_AT_ONCE in (len(rows), self._db.execute(query, limits).rowcount)
        return self._may_need_sweep

    def pending(self) -> list[Update]:
        return [
            _decode(Update, body)
            for (body,) in self._db.execute("SELECT body FROM updates WHERE round IS NULL")
        ]

    def update_bytes(self, id_: bytes) -> bytes | None:
        return self._bytes("SELECT body FROM updates WHERE id = ?", id_)

    def piece(self, hash_: bytes) -> bytes | None:
        if places := self._pieces.get(hash_):
            id_, position = places[0]
            return self._payloads.read(id_, position * PIECE_BYTES, PIECE_BYTES)
        return None

    def sole_piece(self, *, update: bytes = b"", hash_: bytes = b"") -> bytes:
        """A payload of one piece, by its update or by its own hash."""
        return self._bytes("SELECT body FROM pieces WHERE owner = ? OR hash = ?", update, hash_) or b""

    def _inline(self, update: bytes) -> bytes:
        rows = self._db.execute("SELECT body FROM pieces WHERE owner = ? ORDER BY position", (update,))
        return b"".join(body for (body,) in rows)

    def payload(self, update: Update) -> StoredPayload:
        return StoredPayload(update, self._inline(update.id), self._payloads)

    def read(self, round_: int) -> tuple[Seal, list[Update]]:
        body = self._bytes("SELECT body FROM seals WHERE round = ?", round_)
        if body is None or round_ <= self.root.round:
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
        most = window(in_force(self.standing_at(self.last_round), rules))
        after = max(self.root.round, self.last_round - most - rules.staleness)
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
        return chain[-most:]

    def follow(self, switch: Switch, held: Iterable[bytes]) -> None:
        """`held` names the updates that the ledger may still use, whose payloads must stay."""
        with self.transaction():
            start = switch.start
            if self.round_of(start.id) is None:
                assert start.origin is not None
                self._db.execute("UPDATE updates SET round = -1 WHERE round >= ?", (start.round,))
                self._undo_after(start.round)
                self._cut_before(start.origin, held)
            elif start.round < self.last_round:
                self._undo_after(start.round)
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

    def _undo_after(self, round_: int) -> None:
        self._db.execute("DELETE FROM seals WHERE round > ?", (round_,))
        self._db.execute("DELETE FROM standings WHERE round > ?", (round_,))
        self._db.execute("UPDATE updates SET round = NULL WHERE round > ?", (round_,))

    def _spare(self, ids: Iterable[bytes], before: int) -> None:
        query = "UPDATE updates SET round = NULL WHERE id = ? AND round < ?"
        self._db.executemany(query, [(id_, before) for id_ in ids])

    def _cut_before(self, root: Checkpoint, held: Iterable[bytes]) -> None:
        """The root's own updates stay, since the ledger's oldest block still names them."""
        self._spare(held, root.round)
        self._may_need_sweep = True
        self._db.execute("DELETE FROM standings WHERE round <= ?", (root.round,))
        self._set_root(root)

    def trim(self, root: Checkpoint, held: Iterable[bytes]) -> None:
        """Makes the log start at `root`, a checkpoint on it. `sweep` frees the space."""
        with self.transaction():
            self._cut_before(root, held)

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
