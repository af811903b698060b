"""The default transport: hivemind's go-libp2p daemon."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import base58
from hivemind.p2p import P2P, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, P2PDaemonError
from hivemind.utils.multiaddr import Multiaddr

from ..net.overlay import MAX_LINKS
from ..protocol.address import Address, Endpoint, decode_address
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import Identity, key_of, peer_id
from ..protocol.messages import Contact
from .hivemind_directory import Directory
from .hivemind_relay import HOP, Relay, Reservation, reserve
from .interface import PROTOCOL, Acceptor, Stream, Unreachable
from .link import CLOSED
from .listen import Placement

# Beyond twice this many, the daemon closes connections, in use or not. Nodes that were turned away hold some.
KEPT_CONNECTIONS = 4 * MAX_LINKS["bootstrap"]
RELAY_ENDPOINTS = 2  # that a relay gives for itself
PUNCH_SECONDS = 8.0  # the other side first tries a plain dial for five

_FAILURES = (ControlFailure, P2PDaemonError, *CLOSED)
_P2P_CODE, _CIRCUIT_CODE = bytes.fromhex("a503"), bytes.fromhex("a202")  # multiaddr protocols, as varints

if "HIVEMIND_LOGLEVEL" not in os.environ:
    logging.getLogger("hivemind").setLevel(logging.CRITICAL)


class _Daemon(P2P):  # type: ignore[misc]
    @staticmethod
    def _make_process_args(*args: Any, **flags: Any) -> list[str]:
        daemon = P2P._make_process_args(
            *args,
            relayDiscovery=0,
            relayService=0,
            connLo=KEPT_CONNECTIONS,
            connHi=2 * KEPT_CONNECTIONS,
            **flags,
        )
        # In its own process group Ctrl-C misses it, and the node can say goodbye. It ends when the node does.
        launcher = "import os, sys; os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])"
        return [sys.executable, "-IS", "-c", launcher, *daemon]


class _Raw(NamedTuple):
    """hivemind's `Multiaddr` cannot encode a circuit address."""

    encoded: bytes

    def to_bytes(self) -> bytes:
        return self.encoded


def _encode(address: Address) -> _Raw:
    encoded = Multiaddr(address.endpoint.multiaddr).to_bytes()
    if address.relay:
        relay = base58.b58decode(peer_id(address.relay))
        encoded += _P2P_CODE + bytes([len(relay)]) + relay + _CIRCUIT_CODE
    return _Raw(encoded)


def _id(key: bytes) -> Any:
    return PeerID.from_base58(peer_id(key))


def _is_global(endpoint: Endpoint) -> bool:
    return endpoint.ip.is_global if endpoint.ip else not endpoint.is_loopback


def _endpoints(multiaddrs: Sequence[bytes]) -> list[Endpoint]:
    found = []
    for encoded in multiaddrs:
        with suppress(ValueError, LookupError):
            found.append(decode_address(str(Multiaddr(encoded))).endpoint)
    return found


async def _turn_away(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.close()


class HivemindTransport:
    def __init__(self, identity: Identity, identity_path: Path, placement: Placement) -> None:
        self._identity, self._identity_path, self._placement = identity, identity_path, placement
        self._p2p: Any = None
        self._directory: Directory | None = None
        self._reservations: dict[bytes, Reservation] = {}  # by relay

    async def start(self, accept: Acceptor) -> None:
        async def on_stream(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # Only Ed25519 peers speak this protocol.
            with closing(writer), suppress(FormatError, asyncio.CancelledError):
                await accept(Stream(key_of(info.peer_id.to_base58()), reader, writer))

        placement = self._placement
        try:
            self._p2p = await _Daemon.create(
                host_maddrs=[endpoint.multiaddr for endpoint in placement.sockets],
                announce_maddrs=[endpoint.multiaddr for endpoint in placement.announce],
                identity_path=str(self._identity_path),
                check_if_identity_free=False,  # the check starts a second daemon, with UPnP on
                nat_port_map=placement.maps_port,
                auto_nat=not placement.listen.is_loopback,  # also the daemon's only switch for hole punching
                force_reachability="public" if placement.is_public else "private",
                dht_mode="server" if placement.is_public else "client",
                startup_timeout=60,
            )
            await self._replace_relay()
            await self._p2p.add_binary_stream_handler(PROTOCOL, on_stream)
        except _FAILURES as error:
            raise UserError(
                f"The network daemon did not start: {error!s:.300}.",
                "Check --listen, and that /tmp is writable; else reinstall hivemind.",
            ) from None
        self._directory = None
        self._reservations.clear()

    async def _replace_relay(self) -> None:
        """No flag stops the daemon's own relay, but a handler for its protocol takes its place."""
        if self._placement.relays and self._placement.is_public:
            relay = Relay(self._p2p, self._is_connected, self._own_multiaddrs)
            await self._p2p.add_binary_stream_handler(HOP, relay.serve)
        else:
            await self._p2p.add_binary_stream_handler(HOP, _turn_away)
            await self._p2p.remove_binary_stream_handler(HOP)

    def _own_multiaddrs(self) -> list[bytes]:
        own = (Address(endpoint, self._identity.key) for endpoint in self._placement.endpoints())
        best = self._placement.ranked(own)[:RELAY_ENDPOINTS]
        return [Multiaddr(str(address)).to_bytes() for address in best]

    async def _relayed_addresses(self, relay: bytes, *given: Endpoint) -> list[Address]:
        if not await self.is_connected(relay):
            self._reservations.pop(relay, None)
            return []
        held = self._reservations.get(relay, Reservation())
        if time.monotonic() >= held.renew_at:
            held = self._reservations[relay] = await reserve(self._p2p, _id(relay))
        if held.multiaddrs is None:
            return []
        # Whoever can reach a relay's private address can reach this node's too.
        endpoints = [*given, *_endpoints(held.multiaddrs[:RELAY_ENDPOINTS])]
        return [
            Address(endpoint, self._identity.key, relay) for endpoint in endpoints if _is_global(endpoint)
        ]

    async def addresses(self, bootstraps: Sequence[bytes] = ()) -> list[Address]:
        relayed = []
        if not self._placement.is_public:
            for seed in self._placement.seeds:
                relayed += await self._relayed_addresses(seed.relay or seed.key, seed.endpoint)
            for key in bootstraps:
                relayed = relayed or await self._relayed_addresses(key)
        return [*dict.fromkeys(relayed), *await self._direct_addresses()]

    async def _direct_addresses(self) -> list[Address]:
        """With mapped ports, and where four other nodes have seen this one."""
        found = []
        with suppress(*_FAILURES):
            for multiaddr in (await self._p2p._client.identify())[1]:
                with suppress(ValueError):
                    found.append(decode_address(f"{multiaddr}/p2p/{self._identity.peer_id}"))
        return found

    async def _connections(self, id_: Any) -> list[bytes]:
        """The multiaddr of each."""
        try:
            return [info.addrs[0].to_bytes() for info in await self._p2p.list_peers() if info.peer_id == id_]
        except (*_FAILURES, ValueError):
            return []

    async def _is_connected(self, id_: Any) -> bool:
        return bool(await self._connections(id_))

    async def is_connected(self, peer: bytes) -> bool:
        return await self._is_connected(_id(peer))

    async def _wait_for_punch(self, peer: bytes) -> None:
        """A stream stays on the connection that it was opened on, so it is worth waiting for a direct one."""
        if not any(_is_global(address.endpoint) for address in await self._direct_addresses()):
            return  # the other side has nowhere to aim
        with suppress(TimeoutError):
            async with asyncio.timeout(PUNCH_SECONDS):
                while all(one.endswith(_CIRCUIT_CODE) for one in await self._connections(_id(peer))):
                    await asyncio.sleep(0.2)

    async def connect(self, addresses: Sequence[Address]) -> None:
        self._reservations.pop(addresses[0].key, None)  # one ends with its connection
        try:
            await self._p2p._client.connect(
                _id(addresses[0].key), [_encode(address) for address in addresses]
            )
        except _FAILURES as error:
            where = addresses[0].endpoint
            if "peer id mismatch" in str(error).lower() or "peer ids don't match" in str(error).lower():
                raise Unreachable(f"the node at {where} has another peer id than the address says") from None
            if addresses[0].relay:
                raise Unreachable(f"the relay at {where} has no way to it") from None
            raise Unreachable(f"what listens at {where} is not the node that the address names") from None
        if addresses[0].relay:
            await self._wait_for_punch(addresses[0].key)

    async def open(self, peer: bytes) -> Stream:
        try:
            _, reader, writer = await self._p2p.call_binary_stream_handler(_id(peer), PROTOCOL)
        except _FAILURES:
            raise Unreachable("it is not serving a run") from None
        return Stream(peer, reader, writer)

    async def hang_up(self, peer: bytes) -> None:
        with suppress(*_FAILURES):
            await self._p2p._client.disconnect(_id(peer))

    async def discover(self, contact: Contact, neighbours: Sequence[bytes], *, search: bool) -> list[Contact]:
        with suppress(*_FAILURES):
            if self._directory is None:
                is_client = not self._placement.is_public
                self._directory = await Directory.open(self._p2p, self._identity, contact.run, is_client)
            directory = self._directory  # a new daemon clears it, at any of these waits
            await directory.meet([_id(peer) for peer in neighbours])
            await directory.publish(contact)
            if search:
                return await directory.search()
        return []

    async def failure(self) -> None:
        await self._p2p._child.wait()

    async def close(self) -> None:
        if self._p2p is None:
            return
        try:
            await asyncio.wait_for(self._p2p.shutdown(), 3)
        except TimeoutError:
            with suppress(ProcessLookupError):
                self._p2p._child.kill()
        Path(self._p2p.daemon_listen_maddr["unix"]).unlink(missing_ok=True)  # left if the daemon died first
