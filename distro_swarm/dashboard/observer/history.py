"""What a dashboard remembers, in one SQLite file of bounded size: old rounds are merged into spans."""

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import groupby
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from ...store.database import Database
from ..stats import Curve, Event, PeerState, Role, Rounds

HISTORY_FILE = "history.db"
HISTORY_VERSION = 2
WHOLE_ROUNDS = 1_024  # the latest, which are never merged
MAX_SPANS = 1_024
MAX_HELD_OUT = 512
MAX_POINTS = 128  # of each other curve
MAX_CREDIT_MARKS = 128
MAX_EVENTS = 4_096
_KEY_BYTES = _COUNT_BYTES = 8

_SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value NOT NULL);
-- Sums over `rounds` rounds, up to `round`. The last three columns cover only the rounds that were timed.
CREATE TABLE spans (
    round INTEGER PRIMARY KEY, seal BLOB NOT NULL, rounds INTEGER NOT NULL, loss REAL NOT NULL,
    trainers REAL NOT NULL, timed INTEGER NOT NULL, seconds REAL NOT NULL, tokens REAL NOT NULL);
CREATE TABLE held_out (round INTEGER PRIMARY KEY, loss REAL NOT NULL, reporters INTEGER NOT NULL);
-- For each author: the start of its key, then its credited tokens, big-endian.
CREATE TABLE credit (round INTEGER PRIMARY KEY, authors BLOB NOT NULL);
CREATE TABLE peers (
    key BLOB PRIMARY KEY, name TEXT NOT NULL, device TEXT NOT NULL, role TEXT NOT NULL, state TEXT NOT NULL,
    first_seen REAL NOT NULL, last_seen REAL NOT NULL);
CREATE TABLE events (
    number INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, round INTEGER NOT NULL, peer TEXT,
    undone INTEGER NOT NULL);
CREATE INDEX events_by_peer ON events (peer);
"""
_TO_VERSION_2 = """
ALTER TABLE peers ADD COLUMN sent REAL NOT NULL DEFAULT 0;
ALTER TABLE peers ADD COLUMN received REAL NOT NULL DEFAULT 0;
ALTER TABLE peers ADD COLUMN rounds INTEGER NOT NULL DEFAULT 0;
CREATE TABLE series (name TEXT, round INTEGER, value REAL NOT NULL, PRIMARY KEY (name, round));
"""


class RoundRecord(Struct, frozen=True):
    round: int
    seal: bytes
    loss: float
    trainers: int
    tokens: int
    seconds: float | None  # None if this node did not see it happen


class PeerRecord(Struct):
    key: bytes
    name: str
    device: str
    role: Role
    state: PeerState
    first_seen: float
    last_seen: float
    # Totals over all its starts. Bytes are floats, since a liar's may not fit SQLite's integers.
    sent: float = 0.0
    received: float = 0.0
    rounds: int = 0


def stride(count: int, most: int) -> int:
    """The least power of two that cuts `count` into at most `most` parts. Such parts nest as it grows."""
    return 1 << max(0, -(-count // most) - 1).bit_length()


def _curve(rows: list[tuple[int, float]]) -> Curve:
    return Curve([round_ for round_, _ in rows], [value for _, value in rows])


class History(Database):
    def __init__(self, path: Path | str) -> None:
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            if db.execute("PRAGMA user_version").fetchone() == (1,):
                db.executescript(f"BEGIN; {_TO_VERSION_2} PRAGMA user_version = 2; COMMIT;")
        settings = "PRAGMA journal_size_limit = 4194304;"
        super().__init__(path, "the dashboard's history", HISTORY_VERSION, _SCHEMA + _TO_VERSION_2, settings)

    def refresh(self) -> None:
        if self._db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it is damaged")

    def fact(self, name: str) -> float | None:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set_fact(self, name: str, value: float) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))

    def last_seal(self) -> tuple[int, bytes] | None:
        row: tuple[int, bytes] | None = self._db.execute(
            "SELECT round, seal FROM spans ORDER BY round DESC LIMIT 1"
        ).fetchone()
        return row

    def add_round(self, record: RoundRecord) -> None:
        timing = (1, record.seconds, float(record.tokens)) if record.seconds else (0, 0, 0)
        self._db.execute(
            "REPLACE INTO spans VALUES (?, ?, 1, ?, ?, ?, ?, ?)",
            (record.round, record.seal, record.loss, record.trainers, *timing),
        )
        if record.round % 16 == 0 or not record.seconds:  # catching up may skip every multiple
            self._merge_old_spans(record.round - WHOLE_ROUNDS)

    def correct_times(self, seconds: Mapping[int, float]) -> None:
        self._db.executemany("UPDATE spans SET seconds = ?2 WHERE round = ?1 AND timed = 1", seconds.items())

    def _merge_old_spans(self, until: int) -> None:
        if self._db.execute("SELECT count(*) FROM spans").fetchone()[0] > WHOLE_ROUNDS + 2 * MAX_SPANS:
            merged = self._db.execute(
                "SELECT max(round), seal, sum(rounds), sum(loss), sum(trainers), sum(timed), sum(seconds),"
                " sum(tokens) FROM spans WHERE round <= ? GROUP BY (round - 1) / ?",
                (until, stride(until, MAX_SPANS)),
            ).fetchall()
            self._db.execute("DELETE FROM spans WHERE round <= ?", (until,))
            self._db.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?)", merged)

    def undo_after(self, round_: int) -> None:
        for table in ("spans", "held_out", "credit", "series"):
            self._db.execute(f"DELETE FROM {table} WHERE round > ?", (round_,))

    def rounds(self, points: int, after: int = 0) -> Rounds:
        """At most `points` + 1 of them. The speed covers four, since rounds can arrive together."""
        first, last = self._db.execute(
            "SELECT (SELECT min(round) FROM spans WHERE round > ?), (SELECT max(round) FROM spans)", (after,)
        ).fetchone()
        rows = self._db.execute(
            "SELECT max(round), round(sum(loss) / sum(rounds), 5), round(sum(trainers) / sum(rounds), 2),"
            " round(sum(seconds) / sum(timed), 3), "
            " CASE WHEN sum(timed)"
            " THEN round(sum(sum(tokens)) OVER late / sum(sum(seconds)) OVER late, 1) END"
            " FROM spans WHERE round > ? GROUP BY (round - 1) / ?"
            " WINDOW late AS (ORDER BY max(round) ROWS 3 PRECEDING) ORDER BY 1",
            (after, stride(last - first + 1, points) if first else 1),
        ).fetchall()
        return Rounds(*([row[column] for row in rows] for column in range(5)))

    def pace(self, rounds: int, longest: float, after: int = 0) -> tuple[float, float] | None:
        """Seconds a round and tokens a second in the latest timed rounds, less any longer than `longest`."""
        timed, seconds, tokens = self._db.execute(
            "SELECT sum(timed), sum(seconds), sum(tokens) FROM (SELECT * FROM spans"
            " WHERE timed AND seconds <= ? * timed AND round > ? ORDER BY round DESC LIMIT ?)",
            (longest, after, rounds),
        ).fetchone()
        return (seconds / timed, tokens / seconds) if timed else None

    def add_held_out(self, round_: int, loss: float, reporters: int) -> bool:
        """Returns False, and keeps the old figure, if more peers stood behind that."""
        changed = self._db.execute(
            "INSERT INTO held_out VALUES (?1, ?2, ?3)"
            " ON CONFLICT (round) DO UPDATE SET loss = ?2, reporters = ?3 WHERE reporters <= ?3",
            (round_, loss, reporters),
        ).rowcount
        count, last = self._db.execute("SELECT count(*), max(round) FROM held_out").fetchone()
        if count > MAX_HELD_OUT:
            self._db.execute(
                "DELETE FROM held_out WHERE round < ?"
                " AND round NOT IN (SELECT min(round) FROM held_out GROUP BY round / ?)",
                (last, stride(last, MAX_HELD_OUT // 2)),
            )
        return bool(changed)

    def held_out(self) -> Curve:
        return _curve(self._db.execute("SELECT round, loss FROM held_out ORDER BY round").fetchall())

    def add_point(self, name: str, round_: int, value: float) -> None:
        self._db.execute("REPLACE INTO series VALUES (?, ?, ?)", (name, round_, value))
        query = "SELECT count(*), max(round) FROM series WHERE name = ?"
        count, last = self._db.execute(query, (name,)).fetchone()
        if count > MAX_POINTS:
            self._db.execute(
                "DELETE FROM series WHERE name = ?1 AND round < ?2"
                " AND round NOT IN (SELECT min(round) FROM series WHERE name = ?1 GROUP BY round / ?3)",
                (name, last, stride(last, MAX_POINTS // 2)),
            )

    def series(self, prefix: str) -> dict[str, Curve]:
        """Those whose names start so, by the rest of their names."""
        rows = self._db.execute(
            "SELECT * FROM series WHERE name GLOB ? ORDER BY name, round", (f"{prefix}*",)
        )
        return {
            name.removeprefix(prefix): _curve([row[1:] for row in points])
            for name, points in groupby(rows, lambda row: row[0])
        }

    def mark_credit(self, round_: int, tokens: Iterable[tuple[bytes, int]]) -> None:
        """Offer it every round. It keeps evenly spaced ones, and reads `tokens` only for those."""
        every = stride(round_, MAX_CREDIT_MARKS)
        if round_ % every == 0:
            authors = b"".join(key[:_KEY_BYTES] + count.to_bytes(_COUNT_BYTES) for key, count in tokens)
            self._db.execute("REPLACE INTO credit VALUES (?, ?)", (round_, authors))
            self._db.execute("DELETE FROM credit WHERE round % ? != 0", (every,))

    def credit_of(self, key: bytes) -> Curve:
        rows = []
        for round_, authors in self._db.execute("SELECT round, authors FROM credit ORDER BY round"):
            at = authors.find(key[:_KEY_BYTES])
            count = authors[at + _KEY_BYTES : at + _KEY_BYTES + _COUNT_BYTES] if at >= 0 else b""
            rows.append((round_, int.from_bytes(count)))
        return _curve(list(rows))

    def peers(self) -> list[PeerRecord]:
        return [PeerRecord(*row) for row in self._db.execute("SELECT * FROM peers")]

    def save_peers(self, changes: Mapping[bytes, PeerRecord | None]) -> None:
        """None forgets a peer."""
        self._db.executemany(
            "REPLACE INTO peers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            map(astuple, filter(None, changes.values())),
        )
        forgotten = [(key,) for key, record in changes.items() if record is None]
        self._db.executemany("DELETE FROM peers WHERE key = ?", forgotten)

    def add_events(self, events: list[Event]) -> None:
        if events:
            self._db.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", map(astuple, events))
            self._db.execute(
                "DELETE FROM events WHERE number <= (SELECT max(number) FROM events) - ?", (MAX_EVENTS,)
            )

    def events(self, most: int, peer: str | None = None) -> list[Event]:
        """Newest first."""
        rows = self._db.execute(
            f"SELECT at, kind, round, peer, undone FROM events {'WHERE peer = :peer' if peer else ''}"
            " ORDER BY number DESC LIMIT :most",
            {"peer": peer, "most": most},
        )
        return [Event(*row) for row in rows]
