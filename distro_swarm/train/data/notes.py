"""What the reading of some data used, left out or found doubtful.

Readers call `note` and `count`. Nothing is kept outside `collected`, so a first look at the data is silent.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

log = logging.getLogger(__name__)

MAX_KINDS = 40  # a field's name is part of a kind, and a file can have any number of them


class Note(NamedTuple):
    what: str
    times: int
    first: str  # its place

    def __str__(self) -> str:
        return f"{self.what}: {self.times:,} ({'the first in ' * (self.times > 1)}{self.first!r})."


class Notes:
    def __init__(self) -> None:
        self.used: Counter[str] = Counter()
        self.remarks: dict[str, Note] = {}


_current: ContextVar[Notes | None] = ContextVar("notes", default=None)


def note(what: str, place: object, times: int = 1) -> None:
    if notes := _current.get():
        if what not in notes.remarks and len(notes.remarks) >= MAX_KINDS:
            what = "Other things left out"
        _, before, first = notes.remarks.get(what) or (what, 0, str(place))
        notes.remarks[what] = Note(what, before + times, first)


def count(used: str) -> None:
    if notes := _current.get():
        notes.used[used] += 1


@contextmanager
def collected() -> Iterator[Notes]:
    token = _current.set(notes := Notes())
    try:
        yield notes
    finally:
        _current.reset(token)


@contextmanager
def warned() -> Iterator[Notes]:
    """Logs each note at the end, even after an error, which they may explain."""
    with collected() as notes:
        try:
            yield notes
        finally:
            for remark in notes.remarks.values():
                log.warning("%s", remark)
