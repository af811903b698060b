"""From addresses to a stream. A plain TCP probe goes first: it can say what is wrong, and it spares
libp2p's back-off, which would shun a node for minutes after a few failed dials."""

import asyncio
import errno
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ..protocol.address import Address, Endpoint
from .interface import Stream, Transport, Unreachable

PROBE_SECONDS = 4.0
CONNECT_SECONDS = 15.0


async def _probe(address: Address, is_allowed: Callable[[Address, Endpoint], bool]) -> Address:
    endpoint, loop = address.endpoint, asyncio.get_running_loop()
    problem = f"{endpoint} is not an address that this node dials"
    try:
        found = await loop.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    except OSError:
        raise Unreachable(f"the name {endpoint.host} is not known to DNS") from None
    for host in list(dict.fromkeys(str(entry[4][0]) for entry in found))[:4]:
        if not is_allowed(address, resolved := Endpoint(host, endpoint.port)):
            continue
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                connection, _ = await loop.create_connection(asyncio.Protocol, host, endpoint.port)
        except TimeoutError:
            problem = f"{endpoint} does not answer, so it is off or a firewall is in the way"
        except OSError as error:
            refused = error.errno == errno.ECONNREFUSED
            problem = f"nothing is listening at {endpoint}" if refused else f"there is no route to {endpoint}"
        else:
            connection.close()
            return replace(address, endpoint=resolved)
    raise Unreachable(problem)


async def answering(
    addresses: Sequence[Address], is_allowed: Callable[[Address, Endpoint], bool]
) -> list[Address]:
    """The addresses that take a connection soon after the first does, resolved. Raises `Unreachable`."""
    probes = [asyncio.create_task(_probe(address, is_allowed)) for address in addresses]
    try:
        for probe in asyncio.as_completed(probes):
            with suppress(Unreachable):
                await probe
                await asyncio.wait(probes, timeout=0.3)
                return [one.result() for one in probes if one.done() and not one.exception()]
        raise (probes and probes[0].exception()) or Unreachable("it has no address")
    finally:
        for one in probes:
            if not one.cancel() and not one.cancelled():
                one.exception()  # seen, so that it is not logged


async def dial(
    transport: Transport,
    peer: bytes,
    addresses: Sequence[Address],
    is_allowed: Callable[[Address, Endpoint], bool],
) -> Stream:
    """Prefers a connection that exists, such as a punched one, then a direct one, then a relay."""
    try:
        async with asyncio.timeout(PROBE_SECONDS + 2 * CONNECT_SECONDS):
            if not await transport.is_connected(peer):
                open_ = await answering(addresses, is_allowed)
                direct = [address for address in open_ if not address.relay]
                relayed = [address for address in open_ if address.relay]
                try:
                    await transport.connect(direct or relayed)
                except Unreachable:
                    if not (direct and relayed):
                        raise
                    await transport.connect(relayed)
            return await transport.open(peer)
    except TimeoutError:
        await transport.hang_up(peer)
        raise Unreachable("it takes the connection and then says nothing") from None
