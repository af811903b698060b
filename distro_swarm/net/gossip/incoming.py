"""An update on its way to this node: what has come of it, and who has the rest."""

from dataclasses import dataclass, field

from ...protocol.records import Update


@dataclass
class Incoming:
    opener: bytes  # the neighbour that announced it first
    since: float
    progress_at: float
    sources: dict[bytes, int] = field(default_factory=dict)  # how many pieces each can be asked for
    reserves: dict[bytes, None] = field(default_factory=dict)  # they hold it, but are not asked yet
    is_overdue: bool = False  # so whoever holds it is asked
    awaited: bool = False  # a seal names it, so it is wanted whatever its slot
    update: Update | None = None
    pieces: dict[bytes, bytes] = field(default_factory=dict)
    leading: int = 0  # pieces held, from the first on
    announced: int = 0  # of those, by a hub
    subscribers: frozenset[bytes] = frozenset()  # to whom a hub streams it

    def lacking(self, id_: bytes, first: int = 0, end: int | None = None) -> list[bytes]:
        if self.update is None:
            return [id_]
        return [piece for piece in dict.fromkeys(self.update.pieces[first:end]) if piece not in self.pieces]

    def lacks(self, id_: bytes, part: bytes) -> bool:
        return (part not in self.pieces and part in self.update.pieces) if self.update else part == id_

    def add(self, hash_: bytes, piece: bytes) -> None:
        assert self.update is not None
        self.pieces[hash_] = piece
        while self.leading < len(self.update.pieces) and self.update.pieces[self.leading] in self.pieces:
            self.leading += 1

    @property
    def is_waiting(self) -> bool:
        """Its reserves are left alone, or no source has all of it yet, and that is not overdue."""
        count = len(self.update.pieces) if self.update else 1
        return not self.is_overdue and (bool(self.reserves) or max(self.sources.values(), default=0) < count)
