"""What the world tells a node's core."""

from dataclasses import dataclass

from ..protocol.address import Address
from ..protocol.admission import Pass
from ..protocol.messages import Contact, Hello, Message
from ..protocol.standing import Order
from ..protocol.status import Status
from .jobs import Outcome


@dataclass(frozen=True)
class Tick:
    """The time of the last `WakeAt` has come."""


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


@dataclass(frozen=True)
class OwnStatus:
    """For the neighbours. A node that shows a dashboard also asks some of them for theirs."""

    status: Status
    asks_others: bool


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
    | OwnStatus
    | Outcome
)
