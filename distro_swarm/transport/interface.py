"""What a node needs of a libp2p stack: authenticated two-way streams to nodes named by key."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..protocol.address import Address
from ..protocol.messages import Contact

PROTOCOL = "/distro-swarm"  # the version is in the first message, so that a mismatch can be explained


class Unreachable(Exception):
    """Its text completes "Cannot reach this node: …"."""


@dataclass(frozen=True)
class Stream:
    peer: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


Acceptor = Callable[[Stream], Awaitable[None]]


class Transport(Protocol):
    async def start(self, accept: Acceptor) -> None:
        """May be called again after `close`."""

    async def addresses(self, bootstraps: Sequence[bytes] = ()) -> list[Address]:
        """Where this node can be dialled, mapped ports and relays included.

        A home peer asks the `bootstraps` to relay for it when none of the nodes that its user named does.
        """

    async def is_connected(self, peer: bytes) -> bool: ...

    async def connect(self, addresses: Sequence[Address]) -> None:
        """The addresses are one node's, with no DNS names. Raises `Unreachable`."""

    async def open(self, peer: bytes) -> Stream:
        """A new stream to a connected node. Raises `Unreachable`."""

    async def hang_up(self, peer: bytes) -> None: ...

    async def discover(self, contact: Contact, neighbours: Sequence[bytes], *, search: bool) -> list[Contact]:
        """Lists this node where others look, if the stack has such a place, and looks there for others."""

    async def failure(self) -> None:
        """Returns if the stack has died."""

    async def close(self) -> None: ...
