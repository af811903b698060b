"""A versioned SQLite file with a write-ahead log."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..protocol.errors import VersionError


class Database:
    """For use from one thread."""

    def __init__(
        self,
        path: Path | str,
        what: str,
        version: int,
        schema: str,
        settings: str,
        older: tuple[int, ...] = (),
    ) -> None:
        """`older` are the versions that the subclass reads too."""
        with ExitStack() as on_failure:  # Windows would not let an open file be moved away
            self._db = db = on_failure.enter_context(closing(sqlite3.connect(path, isolation_level=None)))
            (found,) = db.execute("PRAGMA user_version").fetchone()
            if found not in (0, version, *older):
                raise VersionError(what, found, version)
            db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {settings}")
            if found == 0:
                db.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
            self.refresh()
            on_failure.pop_all()

    def refresh(self) -> None:
        """Reads or checks what a subclass relies on."""

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Also gives a reader one consistent view while a node writes."""
        self._db.execute("BEGIN")
        with self._db:
            yield
