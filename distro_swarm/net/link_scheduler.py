"""Decides what a node writes and reads on which link, and when. Sockets and the simulator both obey it.

A link asks for its next message only when it has room for one, and books each write and read. A booking
gives the seconds to wait. Bookings are never refused, so links share a limit in the order in which they ask.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol import limits, messages
from ..protocol.limits import CHUNK_BYTES, MAX_IDS_PER_MESSAGE, PIECE_BYTES
from ..protocol.messages import Data, Have, Head, Message, Missing, Offer, Packed, Streamed, Want
from .neighbours import Answer, Item, Pace, Stream

SLICE_BYTES = 16_384  # the most that is read at once, or written at once under a cap
PACED_BYTES = 8_192
CAP_BURST_SECONDS = 0.1
LULL_SECONDS = 0.3  # after a full slice was read, a link counts as downloading for this long
WORK_PER_SECOND = 2_000  # that one neighbour may cause; a unit is about a small message
BLOB_SHARE = 0.25  # of a round's bytes, while those flow
BUSY_SECONDS = 1.0
TRICKLE_SECONDS = 2.0  # so that a joiner never takes this node for dead
RETRY_SECONDS = 0.05
OVERFLOW = "it asks faster than it reads"

_LARGE = (messages.Contacts, Offer, messages.Seals, messages.Statuses)


def wire_bytes(size: int) -> float:
    """With what TCP, IP, TLS and stream framing add, for each byte and for each write."""
    return 1.04 * size + 100


def work_of(message: Message) -> float:
    match message:
        case Data() | Packed() | Streamed() | Missing():
            return 0.1  # asked for, or else the end of the link
        case Have(ids) | Want(ids):
            return 1 + len(ids) / 4
        case messages.Contacts(all_) | messages.Statuses(all_) | messages.Orders(all_) | messages.Seals(all_):
            return 4 + 4 * len(all_)  # a signature each
        case messages.GetSeals() | messages.GetStatuses():
            return 20
        case messages.GetCheckpoint() | Offer():
            return 1_000
        case messages.Unknown(size):
            return 1 + size / 1024
    return 1


@dataclass
class Rate:
    """A token bucket that may go into debt. Without `per_second` it is no limit."""

    per_second: float | None
    burst: float
    paid_until: float = -math.inf

    def book(self, cost: float, now: float) -> float:
        if not self.per_second:
            return 0.0
        self.paid_until = max(self.paid_until, now - self.burst / self.per_second) + cost / self.per_second
        return max(0.0, self.paid_until - now)


class LinkScheduler:
    """What a node's links share: the user's caps in bytes a second, the traffic counts, and blobs' turns."""

    def __init__(self, max_upload: float | None = None, max_download: float | None = None) -> None:
        self.sent = self.received = 0
        self.upload = Rate(max_upload, (max_upload or 0) * CAP_BURST_SECONDS)
        self.download = Rate(max_download, (max_download or 0) * CAP_BURST_SECONDS)
        self._blob_credit = 0.0
        self._piece_at = self._chunk_at = -math.inf

    def note_piece(self, now: float) -> None:
        self._piece_at = now
        self._blob_credit = min(self._blob_credit + BLOB_SHARE * PIECE_BYTES, 8 * CHUNK_BYTES)

    def grants_chunk(self, now: float) -> bool:
        """Blobs on one link yield to a round's pieces on all the others."""
        if self._blob_credit >= CHUNK_BYTES:
            self._blob_credit -= CHUNK_BYTES
        elif now - self._piece_at < BUSY_SECONDS and now - self._chunk_at < TRICKLE_SECONDS:
            return False
        self._chunk_at = now
        return True


class LinkSchedule:
    """One link's part of a scheduler. It sends small messages first, then a round's payloads, then blobs."""

    def __init__(self, scheduler: LinkScheduler) -> None:
        self._scheduler = scheduler
        self._messages: deque[Message] = deque()
        self._urgent: deque[tuple[bytes, Callable[[bytes], Message]]] = deque()
        self._bulk: deque[tuple[bytes, Callable[[bytes], Message]]] = deque()
        self._activations: deque[messages.Activations] = deque()  # they give way to the round's updates
        self._streams: deque[Stream] = deque(maxlen=limits.MAX_STREAMED_PARTS)
        self._large_messages = self._replies_due = 0
        self._work, self._slice_read_at = Rate(WORK_PER_SECOND, 2 * WORK_PER_SECOND), -math.inf
        self._pace = Rate(None, PIECE_BYTES)  # the first piece goes at once, to start the others downloading
        self.frame_limit = limits.MAX_UNASKED_BYTES  # the longest message to read
        self.has_overflowed = False  # then the link must end

    def push(self, item: Item) -> None:
        if self.has_overflowed:
            return
        match item, self._messages[-1] if self._messages else None:
            case Pace(bytes_per_second), _:
                self._pace.per_second = bytes_per_second
            case Answer(want, read), _:
                (self._bulk if want.blob else self._urgent).extend((id_, read) for id_ in want.ids)
            case Stream() as stream, _:
                self._streams.append(stream)
                return
            case messages.Activations() as part, _:
                self._activations.append(part)
            case Head() as head, Head():
                self._messages[-1] = head
            case Have(ids), Have(earlier) if len(earlier) + len(ids) <= MAX_IDS_PER_MESSAGE:
                self._messages[-1] = Have(earlier + ids)
            case _:
                assert not isinstance(item, Answer | Stream | Pace)
                self._large_messages += isinstance(item, _LARGE)
                self._messages.append(item)
        if isinstance(item, Want | messages.GetCheckpoint):
            self._replies_due += len(item.ids) if isinstance(item, Want) else 1
            if not isinstance(item, Want) or item.blob:
                self.frame_limit = limits.MAX_FRAME_BYTES
        items = len(self._messages) + len(self._urgent) + len(self._bulk) + len(self._activations)
        self.has_overflowed = (
            items > limits.MAX_QUEUED_ITEMS or self._large_messages > limits.MAX_QUEUED_REPLIES
        )

    def pop(self, now: float) -> Message | None:
        """After None, ask again once something is pushed or `retry_seconds` have passed."""
        if self._messages:
            self._large_messages -= isinstance(self._messages[0], _LARGE)
            return self._messages.popleft()
        while self._streams and not self._urgent:
            if streamed := self._streams.popleft().read():
                return self._noted(streamed, now)
        if self._activations and not self._urgent:
            return self._activations.popleft()
        if not (self._urgent or (self._bulk and self._scheduler.grants_chunk(now))):
            return None
        is_urgent = bool(self._urgent)
        id_, read = (self._urgent or self._bulk).popleft()
        return self._noted(read(id_), now) if is_urgent else read(id_)

    def _noted(self, reply: Message, now: float) -> Message:
        if isinstance(reply, Data | Streamed) and len(reply.body) == PIECE_BYTES:
            self._scheduler.note_piece(now)
        return reply

    @property
    def retry_seconds(self) -> float | None:
        return RETRY_SECONDS if self._bulk else None

    def book_write(self, size: int, now: float) -> tuple[int, float]:
        """How many of `size` bytes to write next, and after how many seconds."""
        scheduler, wait = self._scheduler, 0.0
        # A pace is there for the download, so it must not hold up the requests that would restart that.
        holds_up_requests = self._messages and now - self._slice_read_at >= LULL_SECONDS
        if self._pace.per_second and not holds_up_requests:
            size = min(size, PACED_BYTES)
            wait = self._pace.book(size, now)
        elif scheduler.upload.per_second:
            size = min(size, SLICE_BYTES)
        scheduler.sent += size
        return size, max(wait, scheduler.upload.book(wire_bytes(size), now))

    def book_read(self, size: int, now: float) -> float:
        """The seconds to wait after reading `size` bytes."""
        if size >= SLICE_BYTES:
            self._slice_read_at = now
        self._scheduler.received += size
        return self._scheduler.download.book(wire_bytes(size), now)

    def book_message(self, message: Message, now: float) -> float:
        """The seconds to wait after a whole message. A demanding neighbour is simply read more slowly."""
        if isinstance(message, Data | Packed | Missing | Offer):
            self._replies_due = max(0, self._replies_due - 1)
            if not self._replies_due:
                self.frame_limit = limits.MAX_UNASKED_BYTES
        return self._work.book(work_of(message), now)
