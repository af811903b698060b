"""What waits to be sent on one link: small messages first, then a round's payloads, then blobs."""

from collections import deque
from collections.abc import Callable

from ..protocol.limits import MAX_QUEUED_ITEMS, MAX_QUEUED_REPLIES
from ..protocol.messages import Contacts, Head, Message, Offer, Seals, Statuses
from .neighbours import Answer

_LARGE = (Contacts, Offer, Seals, Statuses)


class Outbox:
    def __init__(self, answer: Callable[[bytes], Message]) -> None:
        self._answer = answer
        self._messages: deque[Message] = deque()
        self._replies = 0
        self._urgent: deque[bytes] = deque()
        self._bulk: deque[bytes] = deque()

    def push(self, item: Message | Answer) -> None:
        if isinstance(item, Answer):
            (self._bulk if item.want.blob else self._urgent).extend(item.want.ids)
        elif isinstance(item, Head) and self._messages and isinstance(self._messages[-1], Head):
            self._messages[-1] = item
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
        if wanted := self._urgent or self._bulk:
            return self._answer(wanted.popleft())
        return None
