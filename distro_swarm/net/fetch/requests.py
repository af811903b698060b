"""Fetches things by hash: each from one neighbour, and from another only if the first stalls."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from ...protocol.codec import digest
from ...protocol.errors import FormatError
from ...protocol.limits import CHUNK_BYTES, KIB, MAX_IDS_PER_MESSAGE, MIB, PIECE_BYTES
from ...protocol.messages import Data, Want
from ..neighbours import Neighbours

BULK_STALL_SECONDS = 5.0
ABSENT_SECONDS = 2.0  # how long a neighbour that lacks part of a blob is left alone
TARGET_DELAY_SECONDS = 0.5  # a longer queue at the sender would hold up gossip
HUB_DELAY_SECONDS = 4.0  # requests wait behind this node's own upload, and the downlink must not run dry
MAX_WINDOW_BYTES = 8 * MIB
SPEED_MEMORY = 0.98  # for each answer
USUAL_WAITS = 4  # before a piece is asked of another; a second copy only adds to a congestion
LEAST_SERVER_SPEED = 128 * KIB  # bytes a second; below that, trainers are asked for blobs too
MOST_STALLS = 6  # how far slow pieces can stretch the stall time

Receiver = Callable[[bytes, Data, float], None]  # with the hash of its body
_Batches = dict[tuple[bytes, bytes | None], list[bytes]]  # by neighbour and blob


@dataclass(eq=False)
class _Lane:
    """One neighbour's requests of one priority. It answers them in order."""

    peer: bytes
    stall_seconds: float
    queue: deque[bytes] = field(default_factory=deque)
    flight: dict[bytes, tuple[int, float]] = field(default_factory=dict)  # size, and when it was asked for
    flying_bytes: int = 0
    window: int = CHUNK_BYTES
    target_delay: float = TARGET_DELAY_SECONDS
    delivered_bytes: float = 0.0  # lately
    busy_seconds: float = 0.0
    waiting_since: float = 0.0  # for the oldest in flight
    trickled_at: float = 0.0  # when part of a long message last came
    stalled: bool = False
    absent_until: dict[bytes | None, float] = field(default_factory=dict)  # by blob

    @property
    def has_room(self) -> bool:
        return not self.stalled and self.flying_bytes < self.window and len(self.flight) < MAX_IDS_PER_MESSAGE

    @property
    def speed(self) -> float | None:
        return self.delivered_bytes / self.busy_seconds if self.busy_seconds else None

    def settle(self, id_: bytes, now: float) -> None:
        if id_ == next(iter(self.flight)):
            self.delivered_bytes = SPEED_MEMORY * self.delivered_bytes + self.flight[id_][0]
            self.busy_seconds = SPEED_MEMORY * self.busy_seconds + now - self.waiting_since
            self.waiting_since, self.stalled = now, False
        size, asked_at = self.flight.pop(id_)
        if now - asked_at > self.target_delay:
            self.window = max(CHUNK_BYTES // 4, self.window - size // 2)
        elif self.flying_bytes >= self.window:
            self.window = min(MAX_WINDOW_BYTES, self.window + size)
        self.flying_bytes -= size


@dataclass(eq=False)
class _Request:
    size: int
    blob: bytes | None
    receivers: dict[Hashable, Receiver] = field(default_factory=dict)
    sources: list[_Lane] = field(default_factory=list)  # anyone may have part of a blob, so it lists none
    asked: list[_Lane] = field(default_factory=list)


class Fetcher:
    def __init__(self, neighbours: Neighbours, stall_seconds: float) -> None:
        self._neighbours = neighbours
        self.stall_seconds = stall_seconds
        self._requests: dict[bytes, _Request] = {}
        self._urgent: dict[bytes, _Lane] = {}
        self._bulk: dict[bytes, _Lane] = {}
        self._changed: dict[_Lane, None] = {}
        self._usual_wait = 0.0  # for a whole piece, from any neighbour
        self._bulk_sources = 2  # at once; on a slow downlink, more would make each of them look stalled

    def link_up(self, peer: bytes) -> None:
        self._urgent[peer] = _Lane(peer, self.stall_seconds)
        self._bulk[peer] = _Lane(peer, BULK_STALL_SECONDS)
        self._offer_blobs([self._bulk[peer]])

    def set_stall_seconds(self, seconds: float) -> None:
        self.stall_seconds = seconds
        for lane in self._urgent.values():
            lane.stall_seconds = seconds

    def widen(self, hub: bytes) -> None:
        lane = self._urgent[hub]
        lane.target_delay, lane.window = HUB_DELAY_SECONDS, max(lane.window, MAX_WINDOW_BYTES // 4)

    def be_patient(self, peer: bytes) -> None:
        """A hub's requests wait behind the data that it sends, and that is no reason to ask for less."""
        self._urgent[peer].target_delay = HUB_DELAY_SECONDS

    def is_delivering(self, peer: bytes) -> bool:
        return bool(self._urgent[peer].flight) and not self._urgent[peer].stalled

    def is_stalled(self, peer: bytes) -> bool:
        return self._urgent[peer].stalled

    def speed_of(self, peer: bytes) -> float | None:
        """Bytes a second, while a round's traffic was asked of it."""
        return self._urgent[peer].speed

    def link_down(self, peer: bytes) -> None:
        for lane in (self._urgent.pop(peer), self._bulk.pop(peer)):
            self._changed.pop(lane, None)
            for id_, request in list(self._requests.items()):
                if lane in request.asked or lane in request.sources:
                    self._give_up_on(lane, id_, request)

    def fetch(self, id_: bytes, size: int, sources: Iterable[bytes], owner: Hashable, to: Receiver) -> None:
        """Something a round waits for. It is forgotten once no source is left."""
        lanes = [self._urgent[peer] for peer in sources if peer in self._urgent]
        if lanes or id_ in self._requests:
            request = self._requests.setdefault(id_, _Request(size, None))
            request.receivers[owner] = to
            lanes = [lane for lane in lanes if lane not in request.sources]
            request.sources += lanes
            self._enqueue(id_, lanes)

    def fetch_bulk(self, id_: bytes, blob: bytes, owner: Hashable, to: Receiver) -> None:
        """Part of a blob, from whoever has it, until it is cancelled."""
        self._requests.setdefault(id_, _Request(CHUNK_BYTES, blob)).receivers[owner] = to
        self._enqueue(id_, self._bulk.values())

    def cancel(self, id_: bytes, owner: Hashable) -> None:
        if request := self._requests.get(id_):
            request.receivers.pop(owner, None)
            if not request.receivers:
                del self._requests[id_]

    def is_fetching(self, id_: bytes) -> bool:
        return id_ in self._requests

    def on_data(self, peer: bytes, data: Data, now: float) -> bool:
        """Returns whether it was part of a blob."""
        id_ = digest(data.body)
        if is_bulk := id_ in (lane := self._bulk[peer]).flight:
            is_quick = now - lane.flight[id_][1] < BULK_STALL_SECONDS / 2
            self._bulk_sources = max(
                1, min(self._bulk_sources + (1 if is_quick else -1), len(self._bulk) + 1)
            )
        elif len(data.body) == PIECE_BYTES:
            self._usual_wait += (now - self._urgent[peer].waiting_since - self._usual_wait) / 8
        self._settle(peer, id_, now)
        if request := self._requests.pop(id_, None):
            for receiver in request.receivers.values():
                receiver(id_, data, now)
        return is_bulk

    def on_missing(self, peer: bytes, id_: bytes, now: float) -> bytes | None:
        """Returns the blob that it is part of, if any."""
        lane = self._settle(peer, id_, now)
        if request := self._requests.get(id_):
            if request.blob:
                lane.absent_until[request.blob] = now + ABSENT_SECONDS
            self._give_up_on(lane, id_, request)
        return request.blob if request else None

    def _settle(self, peer: bytes, id_: bytes, now: float) -> _Lane:
        for lane in (self._urgent[peer], self._bulk[peer]):
            if id_ in lane.flight:
                lane.settle(id_, now)
                self._changed[lane] = None
                if lane is self._bulk[peer]:
                    self._changed.update(dict.fromkeys(self._bulk.values()))
                return lane
        raise FormatError("it sent data that is corrupt, or was not asked for")

    def _give_up_on(self, lane: _Lane, id_: bytes, request: _Request) -> None:
        request.asked = [other for other in request.asked if other is not lane]
        request.sources = [other for other in request.sources if other is not lane]
        if request.blob or request.sources:
            self._requeue(id_, request)
        else:
            del self._requests[id_]

    def _requeue(self, id_: bytes, request: _Request) -> None:
        for lane in self._bulk.values() if request.blob else request.sources:
            lane.queue.appendleft(id_)
            self._changed[lane] = None

    def _enqueue(self, id_: bytes, lanes: Iterable[_Lane]) -> None:
        for lane in lanes:
            lane.queue.append(id_)
            self._changed[lane] = None

    def _offer_blobs(self, lanes: Iterable[_Lane]) -> None:
        ids = [id_ for id_, request in self._requests.items() if request.blob]
        for lane in lanes if ids else ():
            lane.queue = deque(ids)
            self._changed[lane] = None

    def tick(self, now: float) -> None:
        for lane in (*self._urgent.values(), *self._bulk.values()):
            if lane.flight and not lane.stalled and now > self._stalls_at(lane):
                lane.stalled = True
                for id_ in reversed(lane.flight):
                    if request := self._requests.get(id_):
                        self._requeue(id_, request)
        for lane in self._bulk.values():
            lane.absent_until = {blob: at for blob, at in lane.absent_until.items() if at > now}
        self._offer_blobs(self._bulk.values())

    def _stalls_at(self, lane: _Lane) -> float:
        usual = USUAL_WAITS * self._usual_wait if lane is self._urgent[lane.peer] else 0
        quiet_until = max(lane.waiting_since, lane.trickled_at) + max(lane.stall_seconds, usual)
        return min(quiet_until, lane.waiting_since + MOST_STALLS * lane.stall_seconds)

    def is_slowly_receiving(self, peer: bytes, now: float) -> bool:
        """Notes that a long message is coming in, and says whether that can be part of a blob."""
        self._urgent[peer].trickled_at = now
        lane = self._bulk[peer]
        lane.waiting_since, lane.stalled = now, False
        return bool(lane.flight)

    def unanswered_since(self, peer: bytes, now: float) -> float:
        """Blobs yield to a round's traffic, so only the latter can show that a neighbour withholds."""
        lane = self._urgent[peer]
        return lane.waiting_since if lane.flight else now

    def flush(self, now: float, *, awaits_server: bool = False) -> None:
        """Deals waiting requests out in turn to the lanes that have room."""
        if not self._changed:
            return
        lanes, self._changed = list(self._changed), {}
        batches: _Batches = defaultdict(list)
        servers = self._working_servers() if any(lane is self._bulk[lane.peer] for lane in lanes) else []
        if awaits_server:
            lanes = [lane for lane in lanes if lane in servers or lane is self._urgent[lane.peer]]
        while lanes:
            lanes = [lane for lane in lanes if self._ask_one(lane, batches, servers, now)]
        for (peer, blob), ids in batches.items():
            self._neighbours.send(peer, Want(tuple(ids), blob))

    def _working_servers(self) -> list[_Lane]:
        lanes = [lane for peer, lane in self._bulk.items() if self._neighbours.by_key[peer].serves]
        working = [lane for lane in lanes if not lane.stalled]
        is_slow = all(lane.delivered_bytes > 4 * CHUNK_BYTES for lane in working) and (
            sum(lane.speed or LEAST_SERVER_SPEED for lane in working) < LEAST_SERVER_SPEED
        )
        return [] if is_slow else working

    def _ask_one(self, lane: _Lane, batches: _Batches, servers: list[_Lane], now: float) -> bool:
        """A trainer is asked for part of a blob only while no server can send it."""
        if lane.queue and not lane.flight and lane is self._bulk[lane.peer]:
            busy = [other for other in self._bulk.values() if other.flight and not other.stalled]
            slow = [one for one in busy if self._neighbours.by_key[one.peer].serves and one not in servers]
            if lane not in servers and len(busy) - len(slow) >= self._bulk_sources:
                return False
        while lane.queue and lane.has_room:
            id_ = lane.queue.popleft()
            request = self._requests.get(id_)
            if (
                request is None
                or not (request.blob or lane in request.sources)
                or lane.absent_until.get(request.blob, now) > now
                or not all(other.stalled for other in request.asked)
            ):
                continue
            could_send = (one.absent_until.get(request.blob, now) <= now for one in servers)
            if request.blob and lane not in servers and any(could_send):
                continue
            request.asked.append(lane)
            if id_ not in lane.flight:  # else it was cancelled and wanted again, and the answer is on its way
                if not lane.flight:
                    lane.waiting_since = now
                lane.flight[id_] = request.size, now
                lane.flying_bytes += request.size
                batches[lane.peer, request.blob].append(id_)
                return True
        return False
