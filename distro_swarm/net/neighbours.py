"""The nodes that this one has a link to, and what the pure machines ask of those links."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..protocol.address import Address
from ..protocol.admission import Pass
from ..protocol.messages import Features, Head, Message, Want, fit
from ..protocol.release import FIRST_RELEASE, Release


@dataclass(frozen=True)
class Answer:
    """Replies to a `Want`, each read from disk only when the link has room for it."""

    want: Want
    read: Callable[[bytes], Message]


@dataclass(frozen=True)
class Stream:
    """A part of an update for a subscriber, likewise read late. By then the update may be gone."""

    read: Callable[[], Message | None]


@dataclass(frozen=True)
class Pace:
    bytes_per_second: float | None  # from now on; None is as fast as the link takes them


Item = Message | Answer | Stream | Pace


@dataclass(frozen=True)
class Send:
    peer: bytes
    item: Item


@dataclass(frozen=True)
class Dial:
    """Ends in a link, or in a report that it failed."""

    peer: bytes
    addresses: tuple[Address, ...]


@dataclass(frozen=True)
class Drop:
    peer: bytes
    reason: str
    is_ban: bool = False


@dataclass(frozen=True)
class Admit:
    """The connection that has just been greeted becomes the link to this peer, in place of any other."""

    peer: bytes


@dataclass(frozen=True)
class Decline:
    """The connection that has just been greeted gets these messages and is closed. An older link stays."""

    peer: bytes
    messages: tuple[Message, ...] = ()


LinkAction = Send | Dial | Drop | Admit | Decline


@dataclass
class Neighbour:
    outbound: bool
    since: float
    heard_at: float
    admission: Pass | None = None
    head: Head | None = None
    features: Features | None = None  # until it answers; the first release never does
    offers_hub: bool = False
    serves: bool = False  # a bootstrap or a hub, which has the upload to spare for checkpoints and history

    def knows(self, kind: str) -> bool:
        return self.features is not None and kind in self.features.kinds


@dataclass
class Neighbours:
    act: Callable[[LinkAction], None]
    release: Release = FIRST_RELEASE  # the run's, which every neighbour can read
    by_key: dict[bytes, Neighbour] = field(default_factory=dict)

    def send(self, peer: bytes, item: Item) -> None:
        """A neighbour is sent only what its release knows."""
        link = self.by_key.get(peer)
        reader = link.features.release if link and link.features else self.release
        if fitted := item if isinstance(item, Answer | Stream | Pace) else fit(item, reader):
            self.act(Send(peer, fitted))

    def broadcast(self, message: Message) -> None:
        for peer in self.by_key:
            self.send(peer, message)

    def heads(self) -> list[tuple[bytes, Head]]:
        return [(peer, neighbour.head) for peer, neighbour in self.by_key.items() if neighbour.head]


class Misbehaviour(Exception):
    """A neighbour broke the protocol, and is to be dropped."""

    def __init__(self, peer: bytes, reason: object) -> None:
        super().__init__(str(reason))
        self.peer = peer
