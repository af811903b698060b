"""Whom a node tells of an update, uploads its own to, and fetches from.

Without hubs, it tells every neighbour and fetches from any. With them, it uploads to one hub and subscribes
to it. That hub sends it each piece as it comes, unasked, since requests would wait behind its own upload.
The other neighbours are told later, and are asked only if the hub fails to deliver.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_low

from ...protocol.codec import digest
from ...protocol.errors import FormatError
from ...protocol.limits import KIB, MAX_IDS_PER_MESSAGE, MAX_PIECES, PIECE_BYTES
from ...protocol.messages import Fresh, Have, Hub, Subscribe
from ...protocol.records import Update
from ..context import Context
from ..fetch.replies import Replies
from ..fetch.requests import Fetcher
from ..neighbours import Pace
from .incoming import Incoming
from .pacing import StreamSpeed, upload_pace
from .streams import CLOSE_ROUNDS, Streams

LEAST_HUB_BYTES = 8 * KIB  # of a payload; a smaller one costs an uplink next to nothing
CROWD = 64  # updates that wait for a seal; with more, announcing each one alone would outweigh them
BACKUP_SHARE = 1 / 6  # of the grace time, between announcements that most have had from a hub already
NEARLY_AS_FAST = 0.5
FIRST_SCORE, MOST_SCORE = 3, 16
MOST_BACK_OFFS = 6
REMEMBERED_HUBS = 256


@dataclass
class _Record:
    """A hub that misses too many updates is an ordinary neighbour for a while, twice as long each time."""

    score: int = FIRST_SCORE  # updates delivered; a miss costs two
    back_offs: int = 0
    ignored_until: float = -math.inf
    least_score: int = 0  # for now: a round's updates can all be missed at once, in one hitch
    missed_at: float = -math.inf


class Routing:
    def __init__(self, context: Context, fetcher: Fetcher, replies: Replies, *, offers_hub: bool) -> None:
        self._payload_bytes = context.manifest.payload_bytes
        self._me, self._pool, self._neighbours = context.identity.key, context.ledger.pool, context.neighbours
        self._ledger, self._fetcher = context.ledger, fetcher
        self.uses_hubs = self._payload_bytes >= LEAST_HUB_BYTES
        self._offers_hub, self._is_hub = offers_hub, offers_hub and self.uses_hubs
        self._hubs: dict[bytes, _Record] = {}
        self._gone: dict[bytes, _Record] = {}  # so that linking again wipes no record
        self.streams = Streams(context, replies, is_hub=self._is_hub)
        self.subscribed: bytes | None = None  # to which hub
        self._may_stream: set[bytes] = set()  # hubs that it has subscribed to, on their present links
        self._stream_speed = StreamSpeed()
        self._untold: dict[bytes, list[bytes]] = defaultdict(list)  # by neighbour
        self._tell_at = self._hubs_busy_at = self._behind_at = -math.inf
        self._least_lag = math.inf  # in rounds, since it fell behind
        self._uploads: dict[bytes, tuple[bytes, float]] = {}  # own updates: to which hub, and since when
        self._paces: dict[bytes, float | None] = {}

    def link_up(self, peer: bytes) -> None:
        if self._offers_hub:
            self._neighbours.send(peer, Hub())
        if self._is_hub:
            self._fetcher.be_patient(peer)
        self.announce(self._pool.pending, [peer])

    def link_down(self, peer: bytes) -> None:
        self._paces.pop(peer, None)
        self.streams.on_subscribe(peer, is_on=False)
        self._may_stream.discard(peer)
        if peer == self.subscribed:
            self.subscribed = None
        if record := self._hubs.pop(peer, None):
            self._gone = dict([*self._gone.items(), (peer, record)][-REMEMBERED_HUBS:])

    def on_hub(self, peer: bytes) -> None:
        if self.uses_hubs and peer not in self._hubs:
            self._hubs[peer] = self._gone.pop(peer, _Record())
            self._fetcher.widen(peer)

    def _subscribe(self, now: float) -> None:
        """It stays with a hub for as long as that works. Hubs fetch from each other instead."""
        if self._is_hub or self.subscribed in self._working_hubs(now):
            return
        if self.subscribed:
            self._neighbours.send(self.subscribed, Subscribe(False))
        self.subscribed = None
        if (hub := self._hub_for_upload(now)) and self._neighbours.by_key[hub].knows("subscribe"):
            self.subscribed = hub
            self._may_stream.add(hub)
            self._neighbours.send(hub, Subscribe(True))

    def note_streamed(self, peer: bytes, size: int, now: float) -> None:
        if peer not in self._may_stream:
            raise FormatError("it sent an update that was not asked for")
        self._hubs_busy_at = now
        self._stream_speed.note(size, now)

    def is_spare_hub(self, peer: bytes) -> bool:
        return peer in self._hubs and self.subscribed not in (None, peer)

    def _working_hubs(self, now: float) -> list[bytes]:
        return [peer for peer, record in self._hubs.items() if record.ignored_until <= now]

    def hubs_past(self, round_: int, now: float) -> list[bytes]:
        heads = ((peer, self._neighbours.by_key[peer].head) for peer in self._working_hubs(now))
        return [peer for peer, head in heads if head and head.round > round_]

    def _hub_for_upload(self, now: float) -> bytes | None:
        """Among the fastest and the untried, each node draws its own, which spreads a swarm over them."""
        if self.subscribed:
            return self.subscribed
        speeds = {peer: self._fetcher.speed_of(peer) for peer in self._working_hubs(now)}
        least = NEARLY_AS_FAST * max(filter(None, speeds.values()), default=0)
        fast = [peer for peer, speed in speeds.items() if speed is None or speed >= least]
        return min(fast, key=lambda peer: digest(self._me + peer), default=None)

    def announce(self, ids: Iterable[bytes], peers: Iterable[bytes]) -> None:
        listed = tuple(ids)
        for peer in peers:
            for start in range(0, len(listed), MAX_IDS_PER_MESSAGE):
                self._neighbours.send(peer, Have(listed[start : start + MAX_IDS_PER_MESSAGE]))

    def announce_whole(self, update: Update, incoming: Incoming | None, now: float) -> None:
        skipped: set[bytes] = set()
        if incoming:  # those who hold it, and, while this node catches up, those who are long past it
            too_late = update.slot + self._ledger.current.staleness
            skipped = {peer for peer, head in self._neighbours.heads() if head.round >= too_late}
            skipped.update(incoming.sources, () if self._is_hub else incoming.reserves)
        skipped |= self.streams.send_whole(update, incoming)
        is_own, is_from_hub = update.author == self._me, not skipped.isdisjoint(self._hubs)
        hub = None if is_from_hub else self._hub_for_upload(now)
        if hub and is_own:  # the others hear of it once this uplink is free again
            self._uploads[update.id] = hub, now
            self._neighbours.send(hub, Fresh(update.id, len(update.pieces)))
            return
        is_urgent = self._is_hub or (self.uses_hubs and is_own)
        can_wait = is_from_hub or (not is_own and len(self._pool.pending) > CROWD)
        for peer in self._neighbours.by_key:
            if peer not in skipped and (is_urgent or peer == hub):
                self._neighbours.send(peer, Fresh(update.id, len(update.pieces)))
            elif peer not in skipped and can_wait:
                self._untold[peer].append(update.id)
            elif peer not in skipped or peer == update.author:  # who learns that its update has spread
                self._neighbours.send(peer, Have((update.id,)))

    def note_spread(self, id_: bytes) -> None:
        if self._uploads.pop(id_, None):
            self.announce([id_], self._neighbours.by_key)

    def flush(self, arriving: int, now: float) -> float:
        """Sets the uploads' pace and sends the announcements that waited. Returns when to be called again."""
        if not arriving:
            self._stream_speed.pause()
        if (self._uploads or self._paces) and self._payload_bytes > PIECE_BYTES:
            self._pace_uploads(arriving)
        if self._untold and now >= self._tell_at:
            grace = self._ledger.current.grace_seconds
            self._tell_at = now + (BACKUP_SHARE * grace if self._working_hubs(now) else min(grace / 16, 1.0))
            for peer, ids in self._untold.items():
                self.announce(ids, self._neighbours.by_key.keys() & {peer})
            self._untold.clear()
        return self._tell_at if self._untold else math.inf

    def _pace_uploads(self, arriving: int) -> None:
        speed = self._stream_speed.bytes_per_second if self.subscribed else None
        speed = speed or sum(filter(None, map(self._fetcher.speed_of, self._hubs)))
        least = 2 * max(
            self._payload_bytes / self._ledger.current.grace_seconds,
            PIECE_BYTES / self._fetcher.stall_seconds,
        )
        pace = upload_pace(speed, max(arriving, self._ledger.undelivered), least)
        paces = {hub: pace for hub, _ in self._uploads.values() if hub in self._hubs}
        for hub in self._paces | paces:
            if paces.get(hub) != self._paces.get(hub):
                self._neighbours.send(hub, Pace(paces.get(hub)))
        self._paces = paces

    def most_openings(self, peer: bytes, most_pending: int, arriving: int) -> int:
        """How many unfinished fetches a neighbour's announcements may start. A hub's start them all."""
        return most_pending if peer in self._hubs and arriving < 4 * most_pending else most_pending // 8

    def keeps_in_reserve(self, peer: bytes, incoming: Incoming, now: float) -> bool:
        """Whether to leave alone, for now, a neighbour that holds all of an update."""
        hubs = self._working_hubs(now)
        return bool(hubs) and (peer not in hubs or bool(self.subscribed)) and not incoming.is_overdue

    def may_be_unchecked(self, incoming: Incoming) -> bool:
        """A hub passes pieces on before it can see whether they add up to the payload."""
        return not self._hubs.keys().isdisjoint(incoming.sources)

    def note_arrival(self, incoming: Incoming, now: float) -> None:
        if incoming.is_overdue:  # counted only now, or made-up ids could discredit a hub
            self._note_miss(now)
        else:
            for record in filter(None, map(self._hubs.get, incoming.sources)):
                record.score = min(record.score + 1, MOST_SCORE)
                if record.score == MOST_SCORE:
                    record.back_offs = 0

    def _note_miss(self, now: float) -> None:
        for record in map(
            self._hubs.__getitem__, [self.subscribed] if self.subscribed else self._working_hubs(now)
        ):
            if now - record.missed_at > self._ledger.current.grace_seconds:
                record.least_score, record.missed_at = record.score - MOST_SCORE // 2, now
            record.score = max(record.score - 2, record.least_score)
            if record.score < 0:
                record.ignored_until = now + self._ledger.current.patience_seconds * 2**record.back_offs
                record.score, record.back_offs = FIRST_SCORE, min(record.back_offs + 1, MOST_BACK_OFFS)

    def tick(self, arriving: dict[bytes, Incoming], now: float) -> list[bytes]:
        """Gives up on uploads that a hub has not taken. Returns the updates to stop waiting for."""
        if not self.uses_hubs:
            return []
        self._subscribe(now)
        if any(map(self._fetcher.is_delivering, self._hubs)):  # its announcements queue behind its data
            self._hubs_busy_at = now
        for id_, (hub, since) in list(self._uploads.items()):
            # The wait is long, because offering it to everyone only loads a slow uplink further.
            if hub not in self._working_hubs(now) or now - since > self._ledger.current.patience_seconds / 2:
                del self._uploads[id_]
                if hub in self._hubs:
                    self._note_miss(now)
                self._neighbours.broadcast(Fresh(id_, MAX_PIECES))
        self._note_lag(now)
        return [id_ for id_, one in arriving.items() if one.is_waiting and self._is_overdue(one, now)]

    def _note_lag(self, now: float) -> None:
        """A node that is catching up waits for its own backlog, which is no fault of the hub's."""
        rounds = [head.round for _, head in self._neighbours.heads()]
        lag = median_low(rounds or [0]) - self._ledger.head.round  # any one neighbour may lie
        if lag <= CLOSE_ROUNDS:
            self._least_lag = math.inf
        elif lag <= self._least_lag + self._ledger.current.staleness:  # else it is losing ground
            self._least_lag, self._behind_at = min(self._least_lag, lag), now

    def _is_overdue(self, incoming: Incoming, now: float) -> bool:
        rules = self._ledger.current
        if not incoming.reserves:  # with nobody else to ask, the slow part may well be its author's uplink
            return now - incoming.since > rules.patience_seconds
        is_quiet = now - max(incoming.progress_at, self._hubs_busy_at) > self._fetcher.stall_seconds
        is_slow = now - max(incoming.since, self._behind_at) > max(rules.round_seconds, rules.grace_seconds)
        return is_quiet or is_slow or not self._working_hubs(now)
