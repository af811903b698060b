"""What every transport must do. It runs as a program, since a process can import only one of them."""

import asyncio
import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from distro_swarm.protocol.address import Address, Endpoint
from distro_swarm.protocol.identity import Identity
from distro_swarm.transport import loop
from distro_swarm.transport.choice import open_transport
from distro_swarm.transport.interface import Unreachable
from distro_swarm.transport.link import CLOSED
from distro_swarm.transport.listen import Placement, claim_port

SIZE = 3_000_000
PLACES = 3  # for inbound connections to py-libp2p, whose 300 would take a minute to use up


class End:
    def __init__(self, name, folder):
        identity, endpoint = Identity(), claim_port(Endpoint("127.0.0.1", 0), "--listen")
        (path := Path(folder) / identity.peer_id).write_bytes(identity.encode())
        self.key, self.address = identity.key, Address(endpoint, identity.key)
        self.transport = open_transport(name, identity, path, Placement(endpoint, port_map=False))
        self.accepted, self.done = asyncio.Queue(), asyncio.Event()

    async def accept(self, stream):
        self.accepted.put_nowait(stream)
        await self.done.wait()

    async def stream_to(self, other):
        await self.transport.connect([other.address])
        near = await self.transport.open(other.key)
        near.writer.write(b"!")
        far = await other.accepted.get()
        assert await far.reader.readexactly(1) == b"!"
        return near, far


async def has_ended(stream):
    with suppress(*CLOSED):
        return await stream.reader.read() == b""
    return True


async def a_wrong_identity_is_refused(one, other):
    with pytest.raises(Unreachable):
        await one.transport.connect([Address(other.address.endpoint, Identity().key)])


async def streams_name_their_peers_and_carry_much_both_ways(one, other):
    near, far = await one.stream_to(other)
    assert (near.peer, far.peer) == (other.key, one.key) and await one.transport.is_connected(other.key)
    data = os.urandom(SIZE)
    near.writer.write(data)
    far.writer.write(data[::-1])
    there, back = await asyncio.gather(far.reader.readexactly(SIZE), near.reader.readexactly(SIZE))
    assert hashlib.sha256(there + back).digest() == hashlib.sha256(data + data[::-1]).digest()
    near.writer.transport.abort()
    assert await has_ended(far)


async def hanging_up_ends_streams_and_dialling_again_works(one, other):
    _, far = await one.stream_to(other)
    await one.transport.hang_up(other.key)
    assert await has_ended(far) and not await one.transport.is_connected(other.key)
    await one.stream_to(other)


async def it_accepts_more_connections_in_its_life_than_at_once(one, other):
    for _ in range(PLACES + 1):
        await one.stream_to(other)
        await one.transport.hang_up(other.key)
    await one.stream_to(other)


async def it_starts_again_after_closing(one, other):
    near, _ = await one.stream_to(other)
    await other.transport.close()
    assert await has_ended(near)
    await other.transport.start(other.accept)
    await other.stream_to(one)


async def check(name):
    with tempfile.TemporaryDirectory() as folder:
        ends = End(name, folder), End(name, folder)
        try:
            for end in ends:
                await end.transport.start(end.accept)
            if name == "libp2p":
                ends[1].transport._host.get_network()._inbound_limiter.total_tokens = PLACES
            for case in (
                a_wrong_identity_is_refused,
                streams_name_their_peers_and_carry_much_both_ways,
                hanging_up_ends_streams_and_dialling_again_works,
                it_accepts_more_connections_in_its_life_than_at_once,
                it_starts_again_after_closing,
            ):
                await asyncio.wait_for(case(*ends), 60)
                print(case.__name__, flush=True)
        finally:
            for end in ends:
                end.done.set()
                await end.transport.close()


if __name__ == "__main__":
    loop.run(check(sys.argv[1]))
