"""Spreads updates: hear of an id, fetch and check it once, and announce it. `Routing` says to whom."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from ...ledger.batch import payload_size
from ...ledger.chain import Obstacle, check_update, obstacle
from ...ledger.standing import is_welcome
from ...protocol.codec import digest
from ...protocol.errors import FormatError
from ...protocol.limits import MAX_ARRIVING_BYTES, MAX_PENDING_UPDATES, MAX_PIECES, PIECE_BYTES
from ...protocol.messages import Data, Fresh, Streamed
from ...protocol.records import Update
from ...store.log import stored_bytes
from ..context import Context
from ..fetch.replies import Replies
from ..fetch.requests import Fetcher
from .incoming import Incoming
from .routing import Routing
from .streams import CLOSE_ROUNDS

MOST_RIVALS = 4  # for one author and slot; an honest peer redoes a slot only after a reorganisation
RECORD_BYTES = 320
MOST_UNSPREAD = 2
LEAST_PENDING = 2_048  # two rounds of a thousand peers, however large the model


def most_pending(payload_bytes: int) -> int:
    """Updates that a node holds while they wait for a seal."""
    return max(LEAST_PENDING, _most_arriving(payload_bytes))


def _most_arriving(payload_bytes: int) -> int:
    """Unlike those that wait, these are in memory."""
    return min(MAX_PENDING_UPDATES, max(256, MAX_ARRIVING_BYTES // max(payload_bytes, 1)))


class Gossip:
    def __init__(
        self, context: Context, fetcher: Fetcher, routing: Routing, replies: Replies, capacity: int
    ) -> None:
        """`capacity` is the most updates with whole payloads that the log may hold."""
        self._manifest = manifest = context.manifest
        self._ledger, self._log, self._capacity = context.ledger, context.log, capacity
        self._neighbours, self._fetcher, self._routing = context.neighbours, fetcher, routing
        self._incoming: dict[bytes, Incoming] = {}
        self._awaited: set[bytes] = set()  # of those, what a seal names; the log keeps room for them
        self._parts = replies.unlogged
        self._usual = b"", 0  # a head, and the size of a payload there
        self._most_pending = most_pending(manifest.payload_bytes)
        self._most_arriving = _most_arriving(manifest.payload_bytes)
        self._opened: Counter[bytes] = Counter()  # unfinished fetches, by their opener
        self.awaited_progress_at = -float("inf")

    @property
    def last_slot(self) -> int:
        """Later updates are of no use yet; they will come with their seals."""
        return self._ledger.head.round + self._ledger.rules.staleness + 2

    @property
    def _usual_size(self) -> int:
        if self._usual[0] != (head := self._ledger.head).id:
            self._usual = head.id, payload_size(head, self._manifest)
        return self._usual[1]

    @property
    def is_exchanging(self) -> bool:
        """Updates are on their way to this node, or its own has yet to get out."""
        return bool(self._incoming) or self._ledger.has_unspread

    def is_backed_up(self, now: float) -> bool:
        """More own updates would only queue behind these. Bounded, as neighbours may never take them."""
        since = now - self._ledger.current.patience_seconds / 2
        is_queued = bool(self._neighbours.by_key) and self._ledger.count_unspread(since) >= MOST_UNSPREAD
        return is_queued or self._room < 0

    def spread(self, update: Update, now: float, incoming: Incoming | None = None) -> None:
        """For an update that is in the log."""
        self._ledger.hold(update, now)
        self._routing.announce_whole(update, incoming, now)

    def _keep(self, update: Update, payload: bytes, incoming: Incoming, now: float) -> None:
        if incoming.awaited or self._has_disk():
            self._log.put_update(update, payload)
            self._routing.note_arrival(incoming, now)
            self.spread(update, now, incoming)

    def _has_disk(self) -> bool:
        """For an update that no seal names yet."""
        most, count = min(self._most_pending, self._capacity // 4), len(self._ledger.pool.pending)
        held = count * stored_bytes(self._ledger.pool.pending_bytes // max(count, 1))
        has_share = count < MAX_PENDING_UPDATES and held < most * stored_bytes(self._manifest.payload_bytes)
        return has_share and self._room > 0

    @property
    def _room(self) -> int:
        """One place is kept for the update that this node may be training for."""
        held = self._log.in_whole_updates(self._log.updates, self._manifest.payload_bytes)
        return self._capacity - 1 - held - len(self._awaited)

    def can_hold_round(self, updates: int) -> bool:
        return updates <= self._capacity // 4

    def flush(self, now: float) -> float:
        """Call it after each event. Returns when to be called again."""
        return self._routing.flush(len(self._incoming), now)

    def on_have(self, peer: bytes, ids: Iterable[bytes], now: float) -> None:
        for id_ in ids:
            if id_ in self._ledger.pool.updates:
                self._note_spread(id_, now)
            elif self._has_room(peer, id_):
                self._fetch_whole(id_, peer, now, is_unstreamed=peer == self._routing.subscribed)

    def on_fresh(self, peer: bytes, fresh: Fresh, now: float) -> None:
        if update := self._ledger.pool.updates.get(fresh.id):
            if fresh.pieces >= len(update.pieces):
                self._note_spread(fresh.id, now)
        elif self._routing.is_spare_hub(peer):
            if fresh.pieces * PIECE_BYTES >= self._usual_size:
                self.on_have(peer, [fresh.id], now)
        elif self._has_room(peer, fresh.id):
            pieces = MAX_PIECES if self._manifest.payload_bytes <= PIECE_BYTES else fresh.pieces
            self._add_source(fresh.id, self._open(fresh.id, peer, now), peer, pieces, now)

    def on_streamed(self, peer: bytes, part: Streamed, now: float) -> None:
        self._routing.note_streamed(peer, len(part.body), now)
        id_, hash_, data = part.update, digest(part.body), Data(part.body, part.payload)
        if hash_ == id_ and id_ not in self._ledger.pool.updates and self._has_room(peer, id_):
            self._open(id_, peer, now)
        if (incoming := self._incoming.get(id_)) and incoming.lacks(id_, hash_):
            incoming.sources.setdefault(peer, 0)
            self._fetcher.cancel(hash_, id_)
            (self._on_piece if incoming.update else self._on_record)(id_, hash_, data, now)

    def _note_spread(self, id_: bytes, now: float) -> None:
        self._ledger.note_spread(id_, now)
        self._routing.note_spread(id_)

    def require(self, ids: Iterable[bytes], peer: bytes, now: float, *, is_next: bool) -> bool:
        """Fetches a seal's updates from the neighbour that sent it. False if that must wait."""
        if not is_next and len(self._awaited) >= self._most_arriving // 4:
            return False
        lacking = [id_ for id_ in ids if id_ not in self._ledger.pool.updates]
        if len(set(lacking) - self._awaited) > max(0, self._room):
            return False
        hubs = self._routing.hubs_past(self._ledger.head.round + CLOSE_ROUNDS, now)
        for id_ in lacking:
            for source in dict.fromkeys([peer, *hubs]):
                is_unstreamed = source in hubs and (id_ not in self._parts or not self._routing.subscribed)
                self._fetch_whole(id_, source, now, is_unstreamed=is_unstreamed).awaited = True
        self._awaited.update(lacking)
        return True

    def is_coming(self, id_: bytes) -> bool:
        one = self._incoming.get(id_)
        return one is not None and (one.is_waiting or all(map(self._fetcher.is_fetching, one.lacking(id_))))

    def tick(self, now: float) -> None:
        for id_ in self._routing.tick(self._incoming, now):
            incoming = self._incoming[id_]
            incoming.is_overdue = True
            for peer in incoming.reserves:
                self._add_source(id_, incoming, peer, MAX_PIECES, now)
            incoming.reserves.clear()

    def forget_hopeless(self) -> None:
        for id_ in [id_ for id_ in self._incoming if not self.is_coming(id_) or self._wastes_room(id_)]:
            self._forget(id_)
        self._opened = Counter(incoming.opener for incoming in self._incoming.values())

    def _wastes_room(self, id_: bytes) -> bool:
        """Or a neighbour could fill the log with seals whose updates it never sends."""
        if id_ not in self._awaited or self._room >= self._capacity // 4:
            return False
        sources = self._incoming[id_].sources.keys() & self._neighbours.by_key.keys()
        return bool(sources) and all(map(self._fetcher.is_stalled, sources))

    def _has_room(self, peer: bytes, id_: bytes) -> bool:
        head = self._neighbours.by_key[peer].head
        return id_ in self._incoming or not (
            (head is not None and head.round > self.last_slot)
            or not self._has_disk()
            or self._opened[peer]
            >= self._routing.most_openings(peer, self._most_arriving, len(self._incoming))
        )

    def _forget(self, id_: bytes) -> None:
        incoming = self._incoming.pop(id_)
        self._awaited.discard(id_)
        for part in incoming.lacking(id_):
            self._fetcher.cancel(part, id_)
        for part in (id_, *incoming.pieces):
            self._parts.pop(part, None)

    def _open(self, id_: bytes, peer: bytes, now: float) -> Incoming:
        if id_ not in self._incoming:
            self._opened[peer] += 1
            self._incoming[id_] = Incoming(peer, now, now)
        return self._incoming[id_]

    def _fetch_whole(self, id_: bytes, peer: bytes, now: float, *, is_unstreamed: bool) -> Incoming:
        incoming = self._open(id_, peer, now)
        if not is_unstreamed and self._routing.keeps_in_reserve(peer, incoming, now):
            if not incoming.reserves:
                incoming.progress_at = now
            incoming.reserves[peer] = None
        else:
            self._add_source(id_, incoming, peer, MAX_PIECES, now)
        return incoming

    def _add_source(self, id_: bytes, incoming: Incoming, peer: bytes, pieces: int, now: float) -> None:
        known = incoming.sources.get(peer, -1)
        if pieces > known:
            incoming.sources[peer], incoming.progress_at = pieces, now
        self._ask(id_, incoming, peer, max(known, 0) if pieces > known else 0)

    def _ask(self, id_: bytes, incoming: Incoming, peer: bytes, first: int = 0) -> None:
        receiver = partial(self._on_piece if incoming.update else self._on_record, id_)
        has_payload = incoming.update or self._usual_size <= PIECE_BYTES  # one piece comes with its record
        size = RECORD_BYTES + min(self._usual_size, PIECE_BYTES) * bool(has_payload)
        for part in incoming.lacking(id_, first, incoming.sources[peer]):
            self._fetcher.fetch(part, size, [peer], id_, receiver)

    def _on_record(self, id_: bytes, _: bytes, data: Data, now: float) -> None:
        incoming = self._incoming.pop(id_)
        self._awaited.discard(id_)
        update = Update.decode(data.body)
        check_update(update, self._manifest)
        if incoming.awaited:
            self.awaited_progress_at = now
        elif not self._is_worth_holding(update):
            return
        if update.carries(data.payload):
            self._keep(update, data.payload, incoming, now)
        else:
            incoming.update, incoming.progress_at = update, now
            self._incoming[id_], self._parts[id_] = incoming, data.body
            self._awaited.update([id_] * incoming.awaited)
            for peer in incoming.sources:
                self._ask(id_, incoming, peer)
            self._routing.streams.announce_part(id_, id_, incoming)

    def _is_worth_holding(self, update: Update) -> bool:
        head, rules = self._ledger.head, self._ledger.rules
        return (
            head.round - rules.staleness < update.slot <= self.last_slot
            and self._ledger.pool.rivals[update.claim] < MOST_RIVALS
            and is_welcome(head.standing, update, rules)
            and obstacle(update, head, rules) is not Obstacle.REPEAT  # such as one that was cut from the log
        )

    def _on_piece(self, id_: bytes, hash_: bytes, data: Data, now: float) -> None:
        incoming = self._incoming[id_]
        update = incoming.update
        assert update is not None
        if len(data.body) > PIECE_BYTES:
            self._forget(id_)
            raise FormatError("it sent an oversized piece of a payload")
        incoming.add(hash_, data.body)
        incoming.progress_at, self._parts[hash_] = now, data.body
        if incoming.awaited:
            self.awaited_progress_at = now
        self._routing.streams.announce_part(id_, hash_, incoming)
        if incoming.leading < len(update.pieces):
            return
        self._forget(id_)
        *whole, _ = pieces = [incoming.pieces[piece] for piece in update.pieces]
        if all(len(piece) == PIECE_BYTES for piece in whole) and sum(map(len, pieces)) == update.size:
            self._keep(update, b"".join(pieces), incoming, now)
        elif not self._routing.may_be_unchecked(incoming):
            raise FormatError("it sent a payload that does not match its update")
