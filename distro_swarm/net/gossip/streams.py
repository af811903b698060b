"""A hub's side of an update: it sends each part on to its subscribers, and tells the others of it."""

from collections.abc import Iterable
from functools import partial

from ...protocol.messages import Fresh
from ...protocol.records import Update
from ..context import Context
from ..fetch.replies import Replies
from ..neighbours import Stream
from .incoming import Incoming

CLOSE_ROUNDS = 2  # a node that is no further behind is taking part
MOST_UNANNOUNCED = 8  # pieces


class Streams:
    """On a node that is no hub, it sends nothing."""

    def __init__(self, context: Context, replies: Replies, *, is_hub: bool) -> None:
        self._ledger, self._neighbours = context.ledger, context.neighbours
        self._replies, self._is_hub = replies, is_hub
        self._subscribers: set[bytes] = set()

    def on_subscribe(self, peer: bytes, *, is_on: bool) -> None:
        if is_on and self._is_hub:
            self._subscribers.add(peer)
        else:
            self._subscribers.discard(peer)

    def announce_part(self, id_: bytes, part: bytes, incoming: Incoming) -> None:
        """In growing steps: the first piece starts the downloads, and each announcement costs a request."""
        if not (self._is_hub and incoming.update):
            return
        if part == id_:
            incoming.subscribers = self._subscribers_for(incoming.update, incoming)
        incoming.subscribers &= self._subscribers  # one that has linked again would take it for an offence
        self._send(id_, [part], incoming.subscribers)
        step = min(max(1, incoming.announced), MOST_UNANNOUNCED)
        if incoming.announced + step <= incoming.leading < len(incoming.update.pieces):
            incoming.announced, fresh = incoming.leading, Fresh(id_, incoming.leading)
            for peer in self._neighbours.by_key:
                if peer not in incoming.sources and peer not in incoming.subscribers:
                    self._neighbours.send(peer, fresh)

    def send_whole(self, update: Update, incoming: Incoming | None) -> frozenset[bytes]:
        """Sends an update that did not come in parts. Returns who has been sent it, now or before."""
        if incoming and incoming.update:
            return incoming.subscribers
        subscribers = self._subscribers_for(update, incoming)
        pieces = update.pieces if len(update.pieces) > 1 else ()  # a single one travels with the record
        self._send(update.id, [update.id, *pieces], subscribers)
        return subscribers

    def _subscribers_for(self, update: Update, incoming: Incoming | None) -> frozenset[bytes]:
        if not self._subscribers or (incoming and incoming.awaited):  # once it is sealed, most have it
            return frozenset()
        holders = {update.author, *incoming.sources, *incoming.reserves} if incoming else set()
        first = self._ledger.head.round - CLOSE_ROUNDS
        close = (peer for peer, head in self._neighbours.heads() if head.round >= first)
        return frozenset(self._subscribers.intersection(close) - holders)

    def _send(self, id_: bytes, parts: Iterable[bytes], subscribers: frozenset[bytes]) -> None:
        for part in parts if subscribers else ():
            stream = Stream(partial(self._replies.streamed, id_, part))
            for peer in self._neighbours.by_key:
                if peer in subscribers:
                    self._neighbours.send(peer, stream)
