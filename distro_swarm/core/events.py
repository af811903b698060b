"""What the world tells a node's core."""

import msgspec

from ..net.pipeline.router import Passed
from ..protocol.address import Address
from ..protocol.messages import Contact, Hello, Message
from ..protocol.standing import Order
from ..protocol.status import Status
from .chores import Result
from .jobs import Outcome


class Input(msgspec.Struct, frozen=True):
    """Any event but a job's outcome or a chore's result."""


class Tick(Input, frozen=True):
    """The time of the last `WakeAt` has come."""


class Greeted(Input, frozen=True):
    """Hellos were exchanged. The answer is one `Admit` or `Decline`, before any `Send` to that peer."""

    peer: bytes
    outbound: bool
    hello: Hello


class LinkDown(Input, frozen=True):
    peer: bytes
    misbehaved: bool = False
    reason: str = "the connection closed"


class DialEnded(Input, frozen=True):
    peer: bytes


class Received(Input, frozen=True):
    peer: bytes
    message: Message


class Receiving(Input, frozen=True):
    """A long message is coming in slowly."""

    peer: bytes


class Reachable(Input, frozen=True):
    addresses: tuple[Address, ...]


class Discovered(Input, frozen=True):
    contacts: tuple[Contact, ...]


class Ordered(Input, frozen=True):
    orders: tuple[Order, ...]


class ShardsNeeded(Input, frozen=True):
    blobs: tuple[bytes, ...]


class OwnStatus(Input, frozen=True):
    """For the neighbours. A node that shows a dashboard also asks some of them for theirs."""

    status: Status
    asks_others: bool


Event = Input | Outcome | Result | Passed
