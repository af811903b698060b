"""What the world tells a node's core."""

from dataclasses import dataclass

from ..protocol.address import Address
from ..protocol.admission import Pass
from ..protocol.messages import Contact, Hello, Message
from ..protocol.standing import Order
from .jobs import Outcome


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Greeted:
    """Hellos were exchanged. The answer is one `Admit` or `Decline`, before any `Send` to that peer."""

    peer: bytes
    outbound: bool
    hello: Hello


@dataclass(frozen=True)
class LinkUp:
    peer: bytes
    outbound: bool
    admission: Pass | None = None


@dataclass(frozen=True)
class LinkDown:
    peer: bytes
    misbehaved: bool = False
    reason: str = "the connection closed"


@dataclass(frozen=True)
class DialEnded:
    peer: bytes


@dataclass(frozen=True)
class Received:
    peer: bytes
    message: Message


@dataclass(frozen=True)
class Receiving:
    """A long message is coming in slowly."""

    peer: bytes


@dataclass(frozen=True)
class Reachable:
    addresses: tuple[Address, ...]


@dataclass(frozen=True)
class Discovered:
    contacts: tuple[Contact, ...]


@dataclass(frozen=True)
class Ordered:
    orders: tuple[Order, ...]


@dataclass(frozen=True)
class ShardsNeeded:
    blobs: tuple[bytes, ...]


Event = (
    Tick
    | Greeted
    | LinkUp
    | LinkDown
    | DialEnded
    | Received
    | Receiving
    | Reachable
    | Ordered
    | Discovered
    | ShardsNeeded
    | Outcome
)
