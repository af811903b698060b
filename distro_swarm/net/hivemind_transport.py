"""The default transport: hivemind's go-libp2p daemon."""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import base58
from hivemind.p2p import P2P, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, P2PDaemonError
from hivemind.utils.multiaddr import Multiaddr

from ..protocol.address import Address, decode_address
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import Identity, key_of, peer_id
from ..protocol.messages import Contact
from .hivemind_directory import Directory
from .link import CLOSED
from .placement import Placement
from .transport import PROTOCOL, Acceptor, Stream, Unreachable

_FAILURES = (ControlFailure, P2PDaemonError, *CLOSED)
_P2P_CODE, _CIRCUIT_CODE = bytes.fromhex("a503"), bytes.fromhex("a202")  # multiaddr protocols, as varints

if "HIVEMIND_LOGLEVEL" not in os.environ:
    logging.getLogger("hivemind").setLevel(logging.CRITICAL)


def _command(args: tuple[Any, ...], flags: dict[str, Any], *, relays: bool) -> list[str]:
    # With relay discovery on, a home peer takes minutes to settle on the relay that it was given.
    daemon = P2P._make_process_args(*args, relayDiscovery=0, relayService=relays, **flags)
    # In its own process group Ctrl-C misses it, and the node can say goodbye. It ends when the node does.
    return [
        sys.executable,
        "-IS",
        "-c",
        "import os, sys; os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])",
        *daemon,
    ]


class _Daemon(P2P):  # type: ignore[misc]
    _make_process_args = staticmethod(lambda *args, **flags: _command(args, flags, relays=False))


class _Relay(P2P):  # type: ignore[misc]
    _make_process_args = staticmethod(lambda *args, **flags: _command(args, flags, relays=True))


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


class HivemindTransport:
    def __init__(self, identity: Identity, identity_path: Path, placement: Placement) -> None:
        self._identity, self._identity_path, self._placement = identity, identity_path, placement
        self._p2p: Any = None
        self._directory: Directory | None = None

    async def start(self, accept: Acceptor) -> None:
        async def on_stream(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                with suppress(FormatError, asyncio.CancelledError):  # only Ed25519 peers speak this protocol
                    await accept(Stream(key_of(info.peer_id.to_base58()), reader, writer))
            finally:
                writer.close()

        placement = self._placement
        relays = [str(seed) for seed in placement.seeds if not (seed.relay or seed.endpoint.is_loopback)]
        needs_relay = bool(relays) and not placement.is_public
        try:
            self._p2p = await (_Relay if placement.relays else _Daemon).create(
                host_maddrs=[endpoint.multiaddr for endpoint in placement.sockets],
                identity_path=str(self._identity_path),
                check_if_identity_free=False,  # the check starts a second daemon, with UPnP on
                nat_port_map=placement.maps_port,
                auto_nat=False,
                force_reachability="public" if placement.is_public else "private",
                dht_mode="server" if placement.is_public else "client",
                use_auto_relay=needs_relay,
                trusted_relays=relays if needs_relay else None,
                startup_timeout=60,
            )
            await self._p2p.add_binary_stream_handler(PROTOCOL, on_stream)
        except _FAILURES as error:
            raise UserError(
                f"The network daemon did not start: {error!s:.300}.",
                "Check --listen, and that /tmp is writable; else reinstall hivemind.",
            ) from None
        self._directory = None

    async def addresses(self) -> list[Address]:
        found = []
        with suppress(*_FAILURES):
            for multiaddr in (await self._p2p._client.identify())[1]:
                with suppress(ValueError):
                    found.append(decode_address(f"{multiaddr}/p2p/{self._identity.peer_id}"))
        return found

    async def is_connected(self, peer: bytes) -> bool:
        try:
            return any(info.peer_id == _id(peer) for info in await self._p2p.list_peers())
        except (*_FAILURES, ValueError):
            return False

    async def connect(self, addresses: Sequence[Address]) -> None:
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
            await self._directory.meet([_id(peer) for peer in neighbours])
            await self._directory.publish(contact)
            if search:
                return await self._directory.search()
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
