"""Both sides of libp2p's circuit relay protocol (version 2), on the daemon's streams.

The daemon's own cannot be used. It always starts a relay that cuts a circuit at 128 KiB, and that one
replaces the configured one on most starts. Its client asks a relay once an hour at most, so a home peer
stays unreachable after any break. The daemon still dials and accepts the circuits themselves.
"""

import asyncio
import math
import resource
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError
from hivemind.p2p import PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import P2PDaemonError, read_unsigned_varint, write_pbmsg

from ..net.overlay import MAX_LINKS
from ..protocol.limits import GIB, KIB
from .link import CLOSED

HOP = "/libp2p/circuit/relay/0.2.0/hop"  # to a relay
STOP = "/libp2p/circuit/relay/0.2.0/stop"  # from a relay to the node that is dialled
RESERVE, CONNECT, STATUS = range(3)
STOP_CONNECT = 0
OK, RESOURCE_LIMIT_EXCEEDED, CONNECTION_FAILED, NO_RESERVATION, UNEXPECTED_MESSAGE = 100, 201, 203, 204, 401

MAX_CIRCUITS = MAX_LINKS["bootstrap"] * MAX_LINKS["trainer"] // 2  # every link of every neighbour
MAX_CIRCUITS_PER_PEER = MAX_LINKS["bootstrap"]
OTHER_FILES = 1_024  # the node's links, database and chunks
MAX_MESSAGE_BYTES = 4 * KIB
COPY_BYTES = 64 * KIB
ANSWER_SECONDS = 10.0
RESERVATION_SECONDS = 3_600
RENEW_SECONDS = 1_500.0  # go-libp2p counts each renewal against its limit for half an hour
RETRY_SECONDS = 60.0
MIN_CIRCUIT_BYTES = GIB

_FAILURES = (P2PDaemonError, DecodeError, ValueError, *CLOSED)


def _message_classes(**messages: dict[str, tuple[int, str]]) -> dict[str, Any]:
    """Each field is a number and a type: `number`, `bytes`, `list` of bytes, or another message."""
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"number": field.TYPE_UINT64, "bytes": field.TYPE_BYTES, "list": field.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="circuit.proto")
    for name, fields in messages.items():
        file.message_type.add(name=name).field.extend(
            field(
                name=key,
                number=number,
                label=field.LABEL_REPEATED if kind == "list" else field.LABEL_OPTIONAL,
                type=scalars.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in scalars else kind,
            )
            for key, (number, kind) in fields.items()
        )
    return message_factory.GetMessages([file])


_CLASSES = _message_classes(
    Peer={"id": (1, "bytes")},
    Reservation={"expire": (1, "number"), "addrs": (2, "list")},
    Limit={"data": (2, "number")},
    Hop={
        "type": (1, "number"),
        "peer": (2, "Peer"),
        "reservation": (3, "Reservation"),
        "limit": (4, "Limit"),
        "status": (5, "number"),
    },
    Stop={"type": (1, "number"), "peer": (2, "Peer"), "status": (4, "number")},
)
Hop, Stop = _CLASSES["Hop"], _CLASSES["Stop"]


async def _read(reader: asyncio.StreamReader, kind: Any) -> Any:
    async with asyncio.timeout(ANSWER_SECONDS):
        if (size := await read_unsigned_varint(reader)) > MAX_MESSAGE_BYTES:
            raise ValueError("the message is too long")
        return kind.FromString(await reader.readexactly(size))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(*CLOSED):
        while data := await reader.read(COPY_BYTES):
            writer.write(data)
            await writer.drain()


def _make_room_for_circuits() -> int:
    """Each takes two file descriptors, and the usual soft limit is 256 or 1,024."""
    wanted = 2 * MAX_CIRCUITS + OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - OTHER_FILES, allowed // 2) // 2


class Relay:
    """Joins any two nodes that are connected to this one, for any time and any amount of data.

    It keeps no list of reservations, so none runs out or is lost in a restart.
    """

    def __init__(
        self,
        p2p: Any,
        is_connected: Callable[[Any], Awaitable[bool]],
        own_multiaddrs: Callable[[], Sequence[bytes]],
    ) -> None:
        self._p2p, self._is_connected, self._own_multiaddrs = p2p, is_connected, own_multiaddrs
        self._most_circuits = _make_room_for_circuits()
        self._ends: Counter[Any] = Counter()  # of circuits, by peer

    async def serve(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*_FAILURES, asyncio.CancelledError):
            request, reply = await _read(reader, Hop), Hop(type=STATUS)
            target = PeerID(request.peer.id)
            if request.type == RESERVE:
                reply.status = OK
                reply.reservation.expire = int(time.time()) + RESERVATION_SECONDS
                reply.reservation.addrs.extend(self._own_multiaddrs())
            elif request.type != CONNECT:
                reply.status = UNEXPECTED_MESSAGE
            elif not await self._is_connected(target):  # or the daemon would look for it, and dial it
                reply.status = NO_RESERVATION
            elif not self._has_room(info.peer_id, target):
                reply.status = RESOURCE_LIMIT_EXCEEDED
            elif await self._carry(info.peer_id, target, reader, writer):
                return
            else:
                reply.status = CONNECTION_FAILED
            await write_pbmsg(writer, reply)

    def _has_room(self, *peers: Any) -> bool:
        busiest = max(self._ends[peer] for peer in peers)
        return busiest < MAX_CIRCUITS_PER_PEER and self._ends.total() < 2 * self._most_circuits

    async def _carry(
        self, source: Any, target: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bool:
        """Returns when the circuit has ended, or False if the target did not take it."""
        copies: list[asyncio.Task[None]] = []
        self._ends += (ends := Counter([source, target]))
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                _, far_reader, far_writer = await self._p2p.call_binary_stream_handler(target, STOP)
            with closing(far_writer):
                await write_pbmsg(far_writer, Stop(type=STOP_CONNECT, peer={"id": source.to_bytes()}))
                if (await _read(far_reader, Stop)).status != OK:
                    return False
                await write_pbmsg(writer, Hop(type=STATUS, status=OK))
                directions = (reader, far_writer), (far_reader, writer)
                copies = [asyncio.create_task(_copy(*direction)) for direction in directions]
                await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
                return True
        except _FAILURES:
            return False
        finally:
            self._ends -= ends
            for copy in copies:
                copy.cancel()


class Reservation(NamedTuple):
    multiaddrs: Sequence[bytes] | None = None  # those that the relay gives for itself; None if it is no use
    renew_at: float = -math.inf


async def reserve(p2p: Any, relay: Any) -> Reservation:
    with suppress(*_FAILURES):
        async with asyncio.timeout(ANSWER_SECONDS):
            _, reader, writer = await p2p.call_binary_stream_handler(relay, HOP)
        with closing(writer):
            await write_pbmsg(writer, Hop(type=RESERVE))
            reply = await _read(reader, Hop)
        if reply.status == OK and not 0 < reply.limit.data < MIN_CIRCUIT_BYTES:
            return Reservation(list(reply.reservation.addrs), time.monotonic() + RENEW_SECONDS)
    return Reservation(None, time.monotonic() + RETRY_SECONDS)
