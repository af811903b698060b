"""What waits to be sent on one link: small messages first, then a round's payloads, then blobs."""

from collections import deque
from collections.abc import Callable

from ..protocol.limits import (
    CHUNK_BYTES,
    MAX_IDS_PER_MESSAGE,
    MAX_QUEUED_ITEMS,
    MAX_QUEUED_REPLIES,
    PIECE_BYTES,
)
from ..protocol.messages import Contacts, Data, Have, Head, Message, Offer, Seals, Statuses
from .neighbours import Answer

_LARGE = (Contacts, Offer, Seals, Statuses)

BLOB_SHARE = 0.25  # of a round's bytes, while those flow
BUSY_SECONDS = 1.0
TRICKLE_SECONDS = 2.0  # so that a joiner never takes this node for dead


class Uplink:
    """Shared by a node's links, so that blobs on one yield to a round's payloads on the others."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._credit = 0.0
        self._piece_at = self._chunk_at = -float("inf")

    def note_piece(self) -> None:
        self._piece_at = self._clock()
        self._credit = min(self._credit + BLOB_SHARE * PIECE_BYTES, 8 * CHUNK_BYTES)

    def grants_chunk(self) -> bool:
        now = self._clock()
        if self._credit >= CHUNK_BYTES:
            self._credit -= CHUNK_BYTES
        elif now - self._piece_at < BUSY_SECONDS and now - self._chunk_at < TRICKLE_SECONDS:
            return False
        self._chunk_at = now
        return True


class Outbox:
    def __init__(self, answer: Callable[[bytes], Message], uplink: Uplink | None = None) -> None:
        self._answer, self._uplink = answer, uplink
        self._messages: deque[Message] = deque()
        self._replies = 0
        self._urgent: deque[bytes] = deque()
        self._bulk: deque[bytes] = deque()

    def push(self, item: Message | Answer) -> None:
        last = self._messages[-1] if self._messages else None
        if isinstance(item, Answer):
            (self._bulk if item.want.blob else self._urgent).extend(item.want.ids)
        elif isinstance(item, Head) and isinstance(last, Head):
            self._messages[-1] = item
        elif (
            isinstance(item, Have)
            and isinstance(last, Have)
            and len(last.ids + item.ids) <= MAX_IDS_PER_MESSAGE
        ):
            self._messages[-1] = Have(last.ids + item.ids)
        else:
            self._replies += isinstance(item, _LARGE)
            self._messages.append(item)

    @property
    def is_overflowing(self) -> bool:
        """The other side asks faster than it reads."""
        items = len(self._messages) + len(self._urgent) + len(self._bulk)
        return items > MAX_QUEUED_ITEMS or self._replies > MAX_QUEUED_REPLIES

    def pop(self) -> Message | None:
        if self._messages:
            self._replies -= isinstance(self._messages[0], _LARGE)
            return self._messages.popleft()
        if self._urgent:
            reply = self._answer(self._urgent.popleft())
            if self._uplink and isinstance(reply, Data) and len(reply.body) == PIECE_BYTES:
                self._uplink.note_piece()
            return reply
        if self._bulk and (self._uplink is None or self._uplink.grants_chunk()):
            return self._answer(self._bulk.popleft())
        return None

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    @property
    def has_blobs(self) -> bool:
        return bool(self._bulk)
