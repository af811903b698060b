"""Spreads updates: announce the id, pull the payload once, and announce it on when it is whole."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from ..ledger.chain import check_update
from ..ledger.ledger import Ledger
from ..ledger.standing import is_welcome
from ..protocol.codec import digest
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_IDS_PER_MESSAGE, MAX_PENDING_BYTES, MAX_PENDING_UPDATES, PIECE_BYTES
from ..protocol.manifest import Manifest
from ..protocol.messages import Data, Have
from ..protocol.records import Update
from ..store.log import Log
from .fetcher import Fetcher
from .neighbours import Neighbours

MOST_RIVALS = 4  # for one author and slot; an honest peer redoes a slot only after a reorganisation
_RECORD_BYTES = 320


@dataclass
class _Incoming:
    sources: dict[bytes, None] = field(default_factory=dict)
    awaited: bool = False  # a seal names it, so it is wanted whatever its slot
    update: Update | None = None
    pieces: dict[bytes, bytes] = field(default_factory=dict)

    def lacking(self, id_: bytes) -> list[bytes]:
        if self.update is None:
            return [id_]
        return [piece for piece in dict.fromkeys(self.update.pieces) if piece not in self.pieces]


class Gossip:
    def __init__(
        self, manifest: Manifest, ledger: Ledger, log: Log, neighbours: Neighbours, fetcher: Fetcher
    ) -> None:
        self._manifest, self._ledger, self._log = manifest, ledger, log
        self._neighbours, self._fetcher = neighbours, fetcher
        self._incoming: dict[bytes, _Incoming] = {}
        self._size = min(manifest.payload_bytes, PIECE_BYTES) + _RECORD_BYTES
        self._most_pending = min(MAX_PENDING_UPDATES, max(256, MAX_PENDING_BYTES // manifest.payload_bytes))
        self._opened: Counter[bytes] = (
            Counter()
        )  # by neighbour: unfinished fetches that it was first to announce
        self.awaited_progress_at = -float("inf")

    @property
    def last_slot(self) -> int:
        """Later updates are of no use yet; they will come with their seals."""
        return self._ledger.head.round + self._ledger.rules.staleness + 2

    def publish(self, update: Update, payload: bytes, now: float, holders: Iterable[bytes] = ()) -> None:
        self._log.put_update(update, payload)
        self._ledger.hold(update, now)
        skipped = set(holders) - {update.author}  # the author learns from this that its update has spread
        for peer in self._neighbours.by_key:
            if peer not in skipped:
                self._neighbours.send(peer, Have((update.id,)))

    def announce(self, ids: Iterable[bytes], peers: Iterable[bytes]) -> None:
        listed = tuple(ids)
        for peer in peers:
            for start in range(0, len(listed), MAX_IDS_PER_MESSAGE):
                self._neighbours.send(peer, Have(listed[start : start + MAX_IDS_PER_MESSAGE]))

    def on_have(self, peer: bytes, ids: Iterable[bytes], now: float) -> None:
        pool, head = self._ledger.pool, self._neighbours.by_key[peer].head
        is_far_ahead = head is not None and head.round > self.last_slot
        for id_ in ids:
            if id_ in pool.updates:
                self._ledger.note_spread(id_, now)
            elif id_ in self._incoming or not (
                is_far_ahead
                or len(pool.pending) >= self._most_pending
                or self._opened[peer] >= self._most_pending // 8
            ):
                self._fetch(id_, peer)

    def require(self, ids: Iterable[bytes], peer: bytes) -> None:
        for id_ in ids:
            if id_ not in self._ledger.pool.updates:
                self._fetch(id_, peer).awaited = True

    def is_coming(self, id_: bytes) -> bool:
        incoming = self._incoming.get(id_)
        return incoming is not None and all(map(self._fetcher.is_fetching, incoming.lacking(id_)))

    def forget_hopeless(self) -> None:
        for id_ in [id_ for id_ in self._incoming if not self.is_coming(id_)]:
            self._forget(id_)
        self._opened = Counter(next(iter(incoming.sources)) for incoming in self._incoming.values())

    def _forget(self, id_: bytes) -> None:
        for part in self._incoming.pop(id_).lacking(id_):
            self._fetcher.cancel(part, id_)

    def _fetch(self, id_: bytes, peer: bytes) -> _Incoming:
        self._opened[peer] += id_ not in self._incoming
        incoming = self._incoming.setdefault(id_, _Incoming())
        incoming.sources[peer] = None
        self._ask(id_, incoming, [peer])
        return incoming

    def _ask(self, id_: bytes, incoming: _Incoming, sources: Iterable[bytes]) -> None:
        receiver = partial(self._on_piece if incoming.update else self._on_record, id_)
        for part in incoming.lacking(id_):
            self._fetcher.fetch(part, self._size, sources, id_, receiver)

    def _on_record(self, id_: bytes, data: Data, now: float) -> None:
        incoming = self._incoming.pop(id_)
        update = Update.decode(data.body)
        check_update(update, self._manifest)
        if incoming.awaited:
            self.awaited_progress_at = now
        elif not self._is_worth_holding(update):
            return
        if update.carries(data.payload):
            self.publish(update, data.payload, now, self._not_to_tell(update, incoming))
        else:
            incoming.update = update
            self._incoming[id_] = incoming
            self._ask(id_, incoming, incoming.sources)

    def _is_worth_holding(self, update: Update) -> bool:
        head, rules = self._ledger.head, self._ledger.rules
        return (
            head.round - rules.staleness < update.slot <= self.last_slot
            and self._ledger.pool.rivals[update.claim] < MOST_RIVALS
            and is_welcome(head.standing, update, rules)
        )

    def _on_piece(self, id_: bytes, data: Data, now: float) -> None:
        incoming = self._incoming[id_]
        update = incoming.update
        assert update is not None
        if len(data.body) > PIECE_BYTES:
            self._forget(id_)
            raise FormatError("it sent an oversized piece of a payload")
        incoming.pieces[digest(data.body)] = data.body
        if incoming.awaited:
            self.awaited_progress_at = now
        if not incoming.lacking(id_):
            del self._incoming[id_]
            payload = b"".join(incoming.pieces[piece] for piece in update.pieces)
            if not update.carries(payload):
                raise FormatError("it sent a payload that does not match its update")
            self.publish(update, payload, now, self._not_to_tell(update, incoming))

    def _not_to_tell(self, update: Update, incoming: _Incoming) -> list[bytes]:
        """Those who hold it, and, while this node catches up, those who are long past it."""
        too_late = update.slot + self._ledger.rules.staleness
        return [
            *incoming.sources,
            *(peer for peer, head in self._neighbours.heads() if head.round >= too_late),
        ]
