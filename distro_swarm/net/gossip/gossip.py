"""Spreads updates: announce the id, pull the payload once, and announce it on when it is whole.

A hub announces each piece as it comes. Its neighbours leave each other's uplinks alone while it delivers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

from ...ledger.chain import check_update
from ...ledger.ledger import Ledger
from ...ledger.standing import is_welcome
from ...protocol.codec import digest
from ...protocol.errors import FormatError
from ...protocol.limits import (
    MAX_IDS_PER_MESSAGE,
    MAX_PENDING_BYTES,
    MAX_PENDING_UPDATES,
    MAX_PIECES,
    PIECE_BYTES,
)
from ...protocol.manifest import Manifest
from ...protocol.messages import Data, Fresh, Have
from ...protocol.records import Update
from ...store.log import Log
from ..fetch.requests import Fetcher
from ..neighbours import Neighbours
from .hubs import Hubs
from .incoming import Incoming

MOST_RIVALS = 4  # for one author and slot; an honest peer redoes a slot only after a reorganisation
RECORD_BYTES = 320
UPLOAD_LEAD = 1.6
MOST_UNSPREAD = 2
CROWD = 64  # updates that wait for a seal; with more, announcing each one alone would outweigh them
BATCHES_PER_GRACE = 16
HUB_BATCHES_PER_GRACE = 6  # most neighbours have heard from a hub already


def most_pending(payload_bytes: int) -> int:
    """Updates that a node holds while they wait for a seal."""
    return min(MAX_PENDING_UPDATES, max(256, MAX_PENDING_BYTES // max(payload_bytes, 1)))


class Gossip:
    def __init__(
        self,
        manifest: Manifest,
        me: bytes,
        ledger: Ledger,
        log: Log,
        neighbours: Neighbours,
        fetcher: Fetcher,
        *,
        offers_hub: bool,
    ) -> None:
        self._manifest, self._me, self._ledger, self._log = manifest, me, ledger, log
        self._neighbours, self._fetcher = neighbours, fetcher
        self.uses_hubs = manifest.payload_bytes > PIECE_BYTES  # a smaller one costs an uplink next to nothing
        self.is_hub = offers_hub and self.uses_hubs
        self.hubs = Hubs(me, fetcher.speed_of, manifest.rules.patience_seconds)
        self._incoming: dict[bytes, Incoming] = {}
        self._streamed: dict[bytes, bytes] = {}  # by hash: the parts that a hub serves before they are whole
        self._size = min(manifest.payload_bytes, PIECE_BYTES) + RECORD_BYTES
        self._most_pending = most_pending(manifest.payload_bytes)
        self._opened: Counter[bytes] = Counter()  # unfinished fetches, by their opener
        self._untold: dict[bytes, list[bytes]] = defaultdict(list)  # by neighbour
        self._tell_at = self._hubs_busy_at = -float("inf")
        self._uploading: dict[bytes, tuple[bytes, float]] = {}  # own updates: to which hub, and since when
        self.awaited_progress_at = -float("inf")

    @property
    def last_slot(self) -> int:
        """Later updates are of no use yet; they will come with their seals."""
        return self._ledger.head.round + self._ledger.rules.staleness + 2

    @property
    def is_exchanging(self) -> bool:
        """Updates are on their way to this node, or its own has yet to get out."""
        return bool(self._incoming) or self._ledger.has_unspread

    def is_backed_up(self, now: float) -> bool:
        """More own updates would only queue behind these. Bounded, as neighbours may never take them."""
        since = now - self._ledger.rules.patience_seconds / 2
        return bool(self._neighbours.by_key) and self._ledger.count_unspread(since) >= MOST_UNSPREAD

    def streamed(self, id_: bytes) -> bytes | None:
        return self._streamed.get(id_)

    def upload_pace(self, peer: bytes) -> float | None:
        """Bytes a second for an own update: somewhat faster than each of the others is coming in.

        A full uplink would hold up the acknowledgements and requests that keep those coming.
        """
        if not (self._incoming and any(hub == peer for hub, _ in self._uploading.values())):
            return None
        speed = sum(filter(None, map(self._fetcher.speed_of, self.hubs.linked)))
        least = 2 * max(
            self._manifest.payload_bytes / self._ledger.rules.grace_seconds,
            PIECE_BYTES / self._fetcher.stall_seconds,
        )
        return max(UPLOAD_LEAD * speed / len(self._incoming), least) if speed else None

    def publish(self, update: Update, payload: bytes, now: float, holders: Iterable[bytes] = ()) -> None:
        # A node that forgot its own update in a power cut would sign another for the same slot.
        with self._log.synced() if update.author == self._me else nullcontext():
            self._log.put_update(update, payload)
        self._ledger.hold(update, now)
        holders = set(holders)
        is_from_hub = not holders.isdisjoint(self.hubs.linked)
        hub = None if is_from_hub else self.hubs.for_upload(now)
        can_wait = is_from_hub or (update.author != self._me and len(self._ledger.pool.pending) > CROWD)
        is_stream = self.is_hub or (self.uses_hubs and update.author == self._me and hub is None)
        if hub and update.author == self._me:  # the others hear of it once this uplink is free again
            self._uploading[update.id] = hub, now
            self._neighbours.send(hub, Fresh(update.id, len(update.pieces)))
            return
        for peer in self._neighbours.by_key:
            if peer not in holders and (is_stream or peer == hub):
                self._neighbours.send(peer, Fresh(update.id, len(update.pieces)))
            elif peer not in holders and can_wait:
                self._untold[peer].append(update.id)
            elif peer not in holders or peer == update.author:  # who learns that its update has spread
                self._neighbours.send(peer, Have((update.id,)))

    def announce(self, ids: Iterable[bytes], peers: Iterable[bytes]) -> None:
        listed = tuple(ids)
        for peer in peers:
            for start in range(0, len(listed), MAX_IDS_PER_MESSAGE):
                self._neighbours.send(peer, Have(listed[start : start + MAX_IDS_PER_MESSAGE]))

    def flush(self, now: float) -> float:
        """Sends the announcements that could wait. Returns when to be called again."""
        if self._untold and now >= self._tell_at:
            grace = self._ledger.rules.grace_seconds
            is_backup = bool(self.hubs.working(now))
            self._tell_at = now + (
                grace / HUB_BATCHES_PER_GRACE if is_backup else min(grace / BATCHES_PER_GRACE, 1.0)
            )
            for peer, ids in self._untold.items():
                self.announce(ids, self._neighbours.by_key.keys() & {peer})
            self._untold.clear()
        return self._tell_at if self._untold else float("inf")

    def on_hub(self, peer: bytes) -> None:
        if self.uses_hubs:
            self.hubs.offer(peer)
            self._fetcher.widen(peer)

    def on_have(self, peer: bytes, ids: Iterable[bytes], now: float) -> None:
        for id_ in ids:
            if id_ in self._ledger.pool.updates:
                self._note_spread(id_, now)
            elif self._has_room(peer, id_):
                self._fetch_whole(id_, peer, now)

    def on_fresh(self, peer: bytes, fresh: Fresh, now: float) -> None:
        if update := self._ledger.pool.updates.get(fresh.id):
            if fresh.pieces >= len(update.pieces):
                self._note_spread(fresh.id, now)
        elif self._has_room(peer, fresh.id):
            pieces = fresh.pieces if self.uses_hubs else MAX_PIECES
            self._add_source(fresh.id, self._open(fresh.id, peer, now), peer, pieces, now)

    def _note_spread(self, id_: bytes, now: float) -> None:
        self._ledger.note_spread(id_, now)
        if self._uploading.pop(id_, None):
            self.announce([id_], self._neighbours.by_key)

    def require(self, ids: Iterable[bytes], peer: bytes, now: float) -> None:
        for id_ in ids:
            if id_ not in self._ledger.pool.updates:
                self._fetch_whole(id_, peer, now).awaited = True

    def is_coming(self, id_: bytes) -> bool:
        incoming = self._incoming.get(id_)
        return incoming is not None and (self._rests_on_a_hub(incoming) or self._is_asked(id_, incoming))

    def tick(self, now: float) -> None:
        """Falls back to plain gossip for whatever the hubs have not delivered in time."""
        rules, has_hubs = self._ledger.rules, bool(self.hubs.working(now))
        if any(map(self._fetcher.is_delivering, self.hubs.linked)):  # its announcements queue behind its data
            self._hubs_busy_at = now
        round_seconds = max(rules.round_seconds, rules.grace_seconds)
        for id_, (hub, since) in list(self._uploading.items()):
            # Patient, because offering it to everyone is the worst cure for a slow uplink.
            if hub not in self.hubs.working(now) or now - since > rules.patience_seconds / 2:
                del self._uploading[id_]
                if hub in self.hubs.linked:
                    self.hubs.missed(now)
                self._neighbours.broadcast(Fresh(id_, MAX_PIECES))
        for id_, incoming in self._incoming.items() if self.uses_hubs else ():
            if not self._rests_on_a_hub(incoming):
                continue
            is_quiet = now - max(incoming.progress_at, self._hubs_busy_at) > self._fetcher.stall_seconds
            is_late = is_quiet or not has_hubs or now - incoming.since > round_seconds
            # With nobody else to ask, the slow part may well be its author's uplink.
            if is_late if incoming.reserves else now - incoming.since > rules.patience_seconds:
                incoming.is_overdue = True
                for peer in incoming.reserves:
                    self._add_source(id_, incoming, peer, MAX_PIECES, now)
                incoming.reserves.clear()

    def forget_hopeless(self) -> None:
        for id_ in [id_ for id_ in self._incoming if not self.is_coming(id_)]:
            self._forget(id_)
        self._opened = Counter(incoming.opener for incoming in self._incoming.values())

    def _rests_on_a_hub(self, incoming: Incoming) -> bool:
        return not incoming.is_overdue and bool(incoming.reserves or not incoming.holders)

    def _is_asked(self, id_: bytes, incoming: Incoming) -> bool:
        return all(map(self._fetcher.is_fetching, incoming.lacking(id_)))

    def _has_room(self, peer: bytes, id_: bytes) -> bool:
        head = self._neighbours.by_key[peer].head
        may_open_more = peer in self.hubs.linked and len(self._incoming) < 4 * self._most_pending
        share = self._most_pending // (1 if may_open_more else 8)
        return id_ in self._incoming or not (
            (head is not None and head.round > self.last_slot)
            or len(self._ledger.pool.pending) >= self._most_pending
            or self._opened[peer] >= share
        )

    def _forget(self, id_: bytes) -> None:
        incoming = self._incoming.pop(id_)
        for part in incoming.lacking(id_):
            self._fetcher.cancel(part, id_)
        for part in (id_, *incoming.pieces):
            self._streamed.pop(part, None)

    def _open(self, id_: bytes, peer: bytes, now: float) -> Incoming:
        if id_ not in self._incoming:
            self._opened[peer] += 1
            self._incoming[id_] = Incoming(peer, now, now)
        return self._incoming[id_]

    def _fetch_whole(self, id_: bytes, peer: bytes, now: float) -> Incoming:
        incoming, hubs = self._open(id_, peer, now), self.hubs.working(now)
        if hubs and peer not in hubs and not incoming.is_overdue:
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
        size = self._size if incoming.update or not self.uses_hubs else RECORD_BYTES
        for part in incoming.lacking(id_, first, incoming.sources[peer]):
            self._fetcher.fetch(part, size, [peer], id_, receiver)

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
            incoming.update, incoming.progress_at = update, now
            self._incoming[id_] = incoming
            for peer in incoming.sources:
                self._ask(id_, incoming, peer)
            self._stream_on(id_, incoming, data.body)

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
        incoming.add(digest(data.body), data.body)
        incoming.progress_at = now
        if incoming.awaited:
            self.awaited_progress_at = now
        if incoming.leading < len(update.pieces):
            self._stream_on(id_, incoming, data.body)
            return
        self._forget(id_)
        payload = b"".join(incoming.pieces[piece] for piece in update.pieces)
        if not update.carries(payload):
            if not self.hubs.linked.keys().isdisjoint(incoming.sources):
                return  # its author signed pieces that do not add up, and a hub passes them on unseen
            raise FormatError("it sent a payload that does not match its update")
        if incoming.is_overdue:  # counted only now, or made-up ids could discredit a hub
            self.hubs.missed(now)
        else:
            self.hubs.delivered(incoming.sources)
        self.publish(update, payload, now, self._not_to_tell(update, incoming))

    def _stream_on(self, id_: bytes, incoming: Incoming, part: bytes) -> None:
        if self.is_hub:
            self._streamed[digest(part)] = part
            for peer in self._neighbours.by_key:
                if peer not in incoming.sources:
                    self._neighbours.send(peer, Fresh(id_, incoming.leading))

    def _not_to_tell(self, update: Update, incoming: Incoming) -> list[bytes]:
        """Those who hold it, and, while this node catches up, those who are long past it."""
        too_late = update.slot + self._ledger.rules.staleness
        return [
            *(incoming.sources if self.is_hub else (*incoming.sources, *incoming.reserves)),
            *(peer for peer, head in self._neighbours.heads() if head.round >= too_late),
        ]
