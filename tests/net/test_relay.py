"""Real daemons behind routers, all driven from this process."""

import asyncio
import itertools
import os
from contextlib import AsyncExitStack, closing
from types import SimpleNamespace

import pytest
from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, read_pbmsg_safe, write_pbmsg

from distro_swarm.protocol.address import Address, Endpoint, decode_address
from distro_swarm.protocol.identity import Identity
from distro_swarm.transport import hivemind_relay, hivemind_transport, loop
from distro_swarm.transport.hivemind_relay import CONNECT, HOP, OK, RESERVE, Hop
from distro_swarm.transport.hivemind_transport import HivemindTransport, _id
from distro_swarm.transport.listen import Placement
from tests import netns

PORT, SIZE = 31337, 2_000_000


async def eventually(condition):
    for _ in range(600):
        if result := await condition():
            return result
        await asyncio.sleep(0.05)
    pytest.fail(f"gave up waiting for {condition}")


class End:
    def __init__(self, internet, folder, namespace, **placement):
        identity, self.namespace, self.accepted = Identity(), namespace, asyncio.Queue()
        (path := folder / identity.peer_id).write_bytes(identity.encode())
        self.key, self.seeds = identity.key, placement.get("seeds", ())
        self.address = Address(Endpoint(internet.addresses[namespace], PORT), identity.key)
        placed = Placement(Endpoint("0.0.0.0", PORT), port_map=False, **placement)
        self.transport = HivemindTransport(identity, path, placed)

    async def start(self):
        async def accept(stream):
            self.accepted.put_nowait(stream)
            await stream.writer.wait_closed()

        with netns.entered(self.namespace):
            await self.transport.start(accept)
        await self.dial_seeds()

    async def dial_seeds(self):
        for seed in self.seeds:
            await self.transport.connect([seed])

    async def relayed(self):
        with netns.entered(self.namespace):
            return [address for address in await self.transport.addresses() if address.relay]

    async def send(self, other, address):
        await self.transport.connect([address])
        near = await self.transport.open(other.key)
        near.writer.write(data := os.urandom(SIZE))
        far = await other.accepted.get()
        with closing(near.writer), closing(far.writer):
            assert await far.reader.readexactly(SIZE) == data

    async def ask(self, relay, **request):
        _, reader, writer = await self.transport._p2p.call_binary_stream_handler(_id(relay.key), HOP)
        await write_pbmsg(writer, Hop(**request))
        await read_pbmsg_safe(reader, reply := Hop())
        return reply.status, writer


class World(AsyncExitStack):
    def __init__(self, internet, folder):
        super().__init__()
        self.internet, self._folder = internet, folder

    async def _end(self, namespace, **placement):
        end = End(self.internet, self._folder, namespace, **placement)
        self.push_async_callback(end.transport.close)
        await end.start()
        return end

    async def host(self, **placement):
        namespace = self.internet.home_host(forwarded_port=PORT)
        announce = (Endpoint(self.internet.addresses[namespace], PORT),)
        return await self._end(namespace, is_bootstrap=True, announce=announce, **placement)

    async def home(self, *seeds, symmetric=False):
        return await self._end(self.internet.home_host(symmetric=symmetric), seeds=seeds)

    async def stock_daemon(self, namespace, flags, **options):
        class Daemon(P2P):
            _make_process_args = staticmethod(lambda *a, **k: P2P._make_process_args(*a, **flags, **k))

        (path := self._folder / namespace).write_bytes((identity := Identity()).encode())
        with netns.entered(namespace):
            daemon = await Daemon.create(
                host_maddrs=[f"/ip4/0.0.0.0/tcp/{PORT}"],
                identity_path=str(path),
                check_if_identity_free=False,
                nat_port_map=False,
                auto_nat=False,
                **options,
            )
        self.push_async_callback(daemon.shutdown)
        return daemon, identity.key


@pytest.fixture
def play(tmp_path):
    if reason := netns.why_unavailable():
        pytest.skip(reason)

    async def main(story):
        with netns.Internet() as internet:
            async with World(internet, tmp_path) as world, asyncio.timeout(100):
                await story(world)

    return lambda story: loop.run(main(story))


def test_homes_reach_each_other_through_the_relay_after_every_start_of_the_host(play):

    async def story(world):
        host = await world.host()
        one, other = await world.home(host.address), await world.home(host.address, symmetric=True)
        for _ in range(4):
            [address, *_] = await eventually(other.relayed)
            assert address == Address(host.address.endpoint, other.key, host.key)
            await one.send(other, address)
            await host.transport.close()
            await eventually(lambda: is_unlisted(other))
            await host.start()
            for home in (one, other):
                await home.transport.hang_up(host.key)
                await home.dial_seeds()

    async def is_unlisted(home):
        return not await home.relayed()

    play(story)


def test_a_capped_node_and_a_home_relay_for_nobody(play):
    async def story(world):
        capped = await world.host(relays=False)
        home = await world.home(capped.address)
        for asker, asked in ((home, capped), (capped, home)):
            with pytest.raises(ControlFailure, match="not supported"):
                await asker.ask(asked, type=RESERVE)
        assert await home.relayed() == []

    play(story)


def test_the_relay_has_room_for_a_full_bootstrap_and_then_says_no(play):
    async def story(world):
        host = await world.host()
        one, other = await world.home(host.address), await world.home(host.address)
        await eventually(other.relayed)
        assert {(await one.ask(host, type=RESERVE))[0] for _ in range(256)} == {OK}

        dial = {"type": CONNECT, "peer": {"id": _id(other.key).to_bytes()}}
        circuits = [await one.ask(host, **dial) for _ in range(257)]
        assert [status for status, _ in circuits] == [OK] * 256 + [hivemind_relay.RESOURCE_LIMIT_EXCEEDED]
        for _, writer in circuits:
            writer.close()

        async def has_room():
            return (await one.ask(host, **dial))[0] == OK

        await eventually(has_room)
        absent = {"id": _id(Identity().key).to_bytes()}
        assert (await one.ask(host, type=CONNECT, peer=absent))[0] == hivemind_relay.NO_RESERVATION
        assert (await one.ask(host, type=9))[0] == hivemind_relay.UNEXPECTED_MESSAGE

    play(story)


def test_the_daemons_own_relay_client_learns_the_announced_address(play):
    """The first release's peers use it. It builds their addresses from what the host's daemon says."""

    async def story(world):
        host = await world.host()
        assert await host.transport.addresses() == [host.address]
        daemon, key = await world.stock_daemon(
            world.internet.home_host(),
            {"relayDiscovery": 0},
            use_auto_relay=True,
            force_reachability="private",
            trusted_relays=[str(host.address)],
        )

        async def circuits():
            return [one for one in map(str, (await daemon._client.identify())[1]) if "circuit" in one]

        address = decode_address(f"{(await eventually(circuits))[0]}/p2p/{daemon.peer_id}")
        assert address == Address(host.address.endpoint, key, host.key)
        await (await world.home()).transport.connect([address])

    play(story)


def test_a_relay_that_would_cut_a_chunk_is_not_advertised(play):
    async def story(world):
        namespace = world.internet.public_host()
        _, key = await world.stock_daemon(namespace, {"relayService": 0}, force_reachability="public")
        home = await world.home(seed := Address(Endpoint(world.internet.addresses[namespace], PORT), key))
        assert (await home.ask(seed, type=RESERVE))[0] == OK
        assert await home.relayed() == []

    play(story)


def test_two_homes_punch_a_hole_once_four_nodes_have_seen_them(play, monkeypatch):
    """Both must dial before either's first packet arrives. Here packets take no time, so the side that
    is told when to dial is told late."""
    copy, delays = hivemind_relay._copy, itertools.cycle([0, 0.3])

    def delayed_copy(reader, writer):
        delay = next(delays)

        async def read(size):
            return await asyncio.sleep(delay, await reader.read(size))

        return copy(SimpleNamespace(read=read), writer)

    monkeypatch.setattr(hivemind_relay, "_copy", delayed_copy)
    monkeypatch.setattr(hivemind_transport, "PUNCH_SECONDS", 30)

    async def story(world):
        hosts = [await world.host() for _ in range(4)]
        one, other = [await world.home(*(host.address for host in hosts)) for _ in range(2)]

        async def are_seen():
            return all([home.address in await home.transport.addresses() for home in (one, other)])

        await eventually(are_seen)
        before = world.internet.received(hosts[0].namespace)
        await one.send(other, Address(hosts[0].address.endpoint, other.key, hosts[0].key))
        assert world.internet.received(hosts[0].namespace) - before < SIZE / 10

    play(story)
