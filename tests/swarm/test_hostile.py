"""A test node that misbehaves towards a real peer, on loopback."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress

import msgpack
import pytest
import uvloop

from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.protocol import messages
from distro_swarm.protocol.address import decode_address
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.limits import MAX_UNASKED_BYTES
from distro_swarm.transport.dialling import dial
from distro_swarm.transport.first_contact import temporary_transport
from distro_swarm.transport.link import CLOSED, Link, frame
from tests import faults
from tests.harness import Swarm, agreed_round, small_run

MOST_BYTES = 40_000_000


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("running")) as swarm:
        host = swarm.host(small_run(10**6, checkpoint_every=5, staleness=4))
        peer = swarm.peer("peer", host.address, prepare=faults.paced)
        peer.wait_for_round(25)
        yield host, peer


@asynccontextmanager
async def link_to(text, run):
    address = decode_address(text)
    async with temporary_transport(Identity(), "hivemind") as transport:
        link = Link(await dial(transport, address.key, [address], lambda *_: True), LinkScheduler())
        await link.greet(messages.Hello(1, run))
        yield link


def framed(body):
    return len(body).to_bytes(4) + body


def junk_ids():
    return tuple(os.urandom(32) for _ in range(1024))


DROPPED = {
    "garbage": lambda _: framed(os.urandom(1000)),
    "oversized": lambda _: (2**31).to_bytes(4) + bytes(10**6),
    "larger than was asked for": lambda _: frame(messages.Data(bytes(MAX_UNASKED_BYTES))),
    "oversized unknown kind": lambda _: framed(msgpack.packb(["later", bytes(MAX_UNASKED_BYTES)])),
    "nested": lambda _: framed(b"\x92\xa4have" + b"\x91" * 400_000 + b"\x00"),
    "unasked data": lambda _: frame(messages.Data(b"anything")),
    "forged contact": lambda run: frame(messages.Contacts((messages.Contact(run, 1, "", "trainer", ()),))),
}
ENDLESS = {
    "heads": lambda _: frame(messages.Head(os.urandom(32), 10**6, 10**9, 10**9)) * 500,
    "unknown kinds": lambda _: framed(msgpack.packb(["later", bytes(100_000)])),
    "announcements": lambda _: frame(messages.Have(junk_ids())),
    "requests": lambda run: frame(messages.Want(junk_ids())) + frame(messages.GetSeals((run,))) * 50,
}


@pytest.mark.parametrize("kind", [*DROPPED, *ENDLESS])
def test_bad_messages_neither_stall_a_peer_nor_grow_it(running, kind):
    _, peer = running
    run = bytes.fromhex(peer.wait_for("joined")["run"])
    memory, first = peer.family()[0].memory_info().rss, peer.round

    async def send(link):
        sent = 0
        while sent < MOST_BYTES:
            await link.write(data := (DROPPED | ENDLESS)[kind](run))
            sent += len(data)
            await asyncio.sleep(0.001)

    async def attack():
        async with link_to(peer.address, run) as link:
            sending = asyncio.create_task(send(link))
            await asyncio.to_thread(peer.wait_for_round, peer.round + (15 if kind in ENDLESS else 1))
            if kind in DROPPED:
                with pytest.raises(CLOSED):
                    for _ in range(1000):
                        await link.receive()
            sending.cancel()
            with suppress(asyncio.CancelledError, *CLOSED):
                await sending

    uvloop.run(attack())

    assert peer.round > first and peer.stderr == ""
    assert peer.family()[0].memory_info().rss - memory < 15_000_000


def test_a_source_of_corrupt_chunks_is_dropped_and_the_download_goes_on(swarm, running):
    _, peer = running
    liar = swarm.peer("liar", peer.address, "--hub", "on", prepare=faults.corrupt_chunks)
    agreed_round([peer, liar])

    joiner = swarm.peer("joiner", liar.address, prepare=faults.paced)

    assert agreed_round([peer, joiner])
    with_liar = [liar.peer_id in event["peers"] for event in joiner.events("neighbours")]
    assert with_liar[0] and not all(with_liar)
