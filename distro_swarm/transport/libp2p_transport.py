"""The second transport: py-libp2p, which needs no daemon and no torch.

It runs on trio, in a thread of its own. A socket pair joins each of its streams to the node's loop, and
carries back-pressure with it. It has no DHT and no relay: nodes meet by peer exchange.
"""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.network.config import ConnectionConfig
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.security.noise import transport as noise
from libp2p.stream_muxer.yamux import yamux
from multiaddr import Multiaddr

from ..protocol.address import Address
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import Identity, key_of, peer_id
from ..protocol.messages import Contact
from .interface import PROTOCOL, Acceptor, Stream, Unreachable
from .listen import Placement

SLICE_BYTES = 60_000  # with its headers, one Noise message
CLOSE_SECONDS = 3.0

T = TypeVar("T")

if "LIBP2P_DEBUG" not in os.environ:
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)
    logging.getLogger("libp2p").addHandler(logging.NullHandler())


def _id(key: bytes) -> Any:
    return ID.from_base58(peer_id(key))


async def _splice(stream: Any, end: socket.socket) -> None:
    """Copies both ways, until either side has closed."""
    local = trio.SocketStream(trio.socket.from_stdlib_socket(end))

    async def copy(read: Callable[[int], Awaitable[Any]], write: Callable[[Any], Awaitable[None]]) -> None:
        with suppress(Exception):  # each layer of the library has its own errors for a closed stream
            while data := await read(SLICE_BYTES):
                await write(data)
        nursery.cancel_scope.cancel()

    async with local, trio.open_nursery() as nursery:
        nursery.start_soon(copy, stream.read, local.send_all)
        nursery.start_soon(copy, local.receive_some, stream.write)
    with trio.move_on_after(CLOSE_SECONDS), suppress(Exception):
        await stream.reset()


async def _hold_connection(swarm: Any, accepted: Any, listener: Any, _: object) -> None:
    """Replaces py-libp2p's handler, which keeps one of 300 places for a connection until the swarm stops."""
    connection = RawConnection(accepted, False)
    with suppress(Exception):  # each layer of the handshake has its own errors
        await (await swarm.upgrade_inbound_raw_conn(connection, listener)).event_closed.wait()
    with suppress(Exception):
        await connection.close()


class Libp2pTransport:
    def __init__(self, identity: Identity, placement: Placement) -> None:
        self._identity, self._placement = identity, placement
        self._host: Any = None
        self._ended: Future[None] | None = None

    async def start(self, accept: Acceptor) -> None:
        self._loop, self._accept = asyncio.get_running_loop(), accept
        started: Future[None] = Future()
        ended: Future[None] = Future()
        self._ended = ended
        for future in (started, ended):
            future.set_running_or_notify_cancel()  # so a cancelled waiter cannot cancel it

        def run() -> None:
            try:
                trio.run(self._serve, started)
            except Exception as error:
                if not started.done():
                    started.set_exception(error)
            finally:
                ended.set_result(None)

        threading.Thread(target=run, name="libp2p", daemon=True).start()
        try:
            await asyncio.wrap_future(started)
        except Exception as error:
            raise UserError(f"py-libp2p did not start: {error!r:.300}.", "Check --listen.") from None

    async def _serve(self, started: "Future[None]") -> None:
        keys = ed25519.create_new_key_pair(self._identity.seed)
        host = new_host(
            key_pair=keys,
            # Its defaults would also accept plaintext, in which anyone can claim any identity.
            sec_opt={noise.PROTOCOL_ID: noise.Transport(keys, x25519.create_new_key_pair().private_key)},
            muxer_opt={yamux.PROTOCOL_ID: yamux.Yamux},
            enable_upnp=self._placement.maps_port,
            # Or it would dial, by itself, addresses that strangers have named.
            connection_config=ConnectionConfig(min_connections=0, low_watermark=0),
        )
        swarm: Any = host.get_network()
        swarm._do_handle_inbound_connection = partial(_hold_connection, swarm)
        host.set_stream_handler(PROTOCOL, self._on_stream)
        sockets = [Multiaddr(endpoint.multiaddr) for endpoint in self._placement.sockets]
        async with host.run(sockets), trio.open_nursery() as self._nursery:
            if not host.get_addrs():
                raise OSError(f"it cannot listen on {self._placement.listen}")
            self._host, self._token = host, trio.lowlevel.current_trio_token()
            started.set_result(None)
            await trio.sleep_forever()

    async def _on_stream(self, stream: Any) -> None:
        try:
            peer = key_of(stream.muxed_conn.peer_id.to_base58())
        except FormatError:  # only Ed25519 peers speak this protocol
            await stream.reset()
            return
        near, far = socket.socketpair()
        asyncio.run_coroutine_threadsafe(self._hand_over(peer, near), self._loop)
        await _splice(stream, far)

    async def _hand_over(self, peer: bytes, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        with closing(writer):
            await self._accept(Stream(peer, reader, writer))

    async def _call(self, work: Callable[[], Awaitable[T]], problem: str) -> T:
        """Runs it on trio. Any failure becomes `Unreachable`."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        async def run() -> None:
            try:
                with suppress(Exception):
                    outcome.set_result(await work())
            finally:
                if not outcome.done():
                    outcome.set_exception(Unreachable(problem))

        def begin() -> None:
            try:
                self._nursery.start_soon(run)
            except RuntimeError:  # it is closing
                outcome.set_exception(Unreachable(problem))

        try:
            self._token.run_sync_soon(begin)
        except trio.RunFinishedError:
            raise Unreachable(problem) from None
        return await asyncio.wrap_future(outcome)

    async def addresses(self, bootstraps: Sequence[bytes] = ()) -> list[Address]:
        return []  # none beyond those of the placement

    async def is_connected(self, peer: bytes) -> bool:
        return bool(self._host.get_network().connections.get(_id(peer)))

    async def connect(self, addresses: Sequence[Address]) -> None:
        direct = [Multiaddr(address.endpoint.multiaddr) for address in addresses if not address.relay]
        if not direct:
            raise Unreachable("it is behind a relay, which only --transport hivemind can use")
        peer = _id(addresses[0].key)

        async def connect() -> None:
            self._host.get_network().unblock_peer(peer)  # the overlay has a back-off of its own
            self._host.get_peerstore().clear_addrs(peer)
            await self._host.connect(PeerInfo(peer, direct))

        await self._call(
            connect, f"what listens at {addresses[0].endpoint} is not the node that the address names"
        )

    async def open(self, peer: bytes) -> Stream:
        async def open_() -> socket.socket:
            stream = await self._host.new_stream(_id(peer), [PROTOCOL])
            near, far = socket.socketpair()
            self._nursery.start_soon(_splice, stream, far)
            return near

        if not await self.is_connected(peer):  # or the library would dial what the peer has told it
            raise Unreachable("it has hung up")
        end = await self._call(open_, "it is not serving a run")
        return Stream(peer, *await asyncio.open_connection(sock=end))

    async def hang_up(self, peer: bytes) -> None:
        with suppress(Unreachable):
            await self._call(lambda: self._host.disconnect(_id(peer)), "")

    async def discover(self, contact: Contact, neighbours: Sequence[bytes], *, search: bool) -> list[Contact]:
        return []

    async def failure(self) -> None:
        assert self._ended is not None
        await asyncio.wrap_future(self._ended)

    async def close(self) -> None:
        if self._host is not None:
            with suppress(trio.RunFinishedError, TimeoutError):
                self._token.run_sync_soon(self._nursery.cancel_scope.cancel)
                await asyncio.wait_for(self.failure(), CLOSE_SECONDS)
