"""Hubs spare home uplinks, and nothing depends on them."""

from collections import Counter

import pytest

from distro_swarm.core import events
from distro_swarm.net.neighbours import Pace, Send, Stream
from distro_swarm.protocol.limits import PIECE_BYTES
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.messages import Fresh, Streamed, Want
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.world import World, share_landed

PAYLOAD, PEERS, ROUNDS = 4 * PIECE_BYTES, 8, 12
FAST = Hardware(upload=1e8)


class Mute(Machine):
    """Offers to be a hub, takes the uploads and tells nobody."""

    def perform(self, action):
        if not (isinstance(action, Send) and isinstance(action.item, Fresh | Stream)):
            super().perform(action)


def home_swarm(hubs=1, kind=Machine, hardware=FAST):
    world = World(1, Rules(ROUNDS, 4.0, 800, 4.0, 20.0, min_peers=PEERS), payload_bytes=PAYLOAD)
    hosts = [world.add(hardware, trains=False, kind=kind) for _ in range(hubs)]
    home = Hardware(batch_seconds=4, upload=1e6, download=1e7)
    return world, hosts, [world.add(home) for _ in range(PEERS)]


def payloads_sent(world, machine):
    return world.network.ports[machine].sent / PAYLOAD / ROUNDS


@pytest.mark.parametrize("hubs", [1, 3])
def test_a_home_peer_uploads_its_update_once(hubs):
    world, hosts, peers = home_swarm(hubs)

    assert share_landed(peers, world.finish()) == 1
    assert max(payloads_sent(world, peer) for peer in peers) < 1.2
    assert max(world.network.ports[peer].received for peer in peers) < 1.1 * (PEERS - 1) * PAYLOAD * ROUNDS
    assert min(payloads_sent(world, host) for host in hosts) > 1


@pytest.mark.parametrize("silently", [False, True])
def test_peers_fall_back_to_gossip_when_the_hub_dies(silently):
    world, (host,), peers = home_swarm()
    world.run(lambda: world.round >= 3)
    world.run_for(3.8)
    host.crash(silently=silently)

    assert share_landed(peers, world.finish()) > 0.95


@pytest.mark.parametrize(("kind", "hardware"), [(Mute, FAST), (Machine, Hardware(upload=3e5))])
def test_a_mute_or_slow_hub_is_soon_not_waited_for(kind, hardware):
    world, _, peers = home_swarm(kind=kind, hardware=hardware)

    assert share_landed(peers, world.finish()) > 0.9
    assert world.clock.now < 49 * ROUNDS / 3  # through the slow hub alone, a round would take 49 s


@pytest.mark.parametrize(("upload", "is_limited"), [(1e7, False), (1.5e5, True)])
def test_a_trainer_knows_when_the_network_keeps_it_idle(upload, is_limited):
    world = World(1, Rules(30, 2.0, 800, 10.0, 60.0, min_peers=4), payload_bytes=PAYLOAD)
    world.add(Hardware(upload=upload), trains=False)
    peers = [world.add(Hardware(batch_seconds=2, upload=upload)) for _ in range(4)]
    world.run(lambda: world.round >= 10)

    assert [peer.core.view().network_wait > 0.2 for peer in peers] == [is_limited] * 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("hubs", [0, 1])
def test_nobody_leaves_the_others_behind_when_the_grace_time_is_too_short(hubs, overlap):
    rules = Rules(30, 1.0, 800, 2.0, 120.0, min_peers=4, overlap=overlap)
    world = World(1, rules, payload_bytes=PAYLOAD)
    world.add(FAST if hubs else Hardware(upload=1e5), trains=False)
    peers = [world.add(Hardware(batch_seconds=0.2, upload=1e5)) for _ in range(4)]
    leads = []

    def is_over():
        rounds = [peer.core.view().head.round if peer.core else 0 for peer in peers]
        leads.append(max(rounds) - min(rounds))
        return max(rounds) == rules.rounds

    world.run(is_over)

    assert max(leads) < rules.staleness
    least = 2 / 3 if overlap and not hubs else 0.85  # that case lands 0.73 to 0.97, by seed
    assert share_landed(peers, world.finish()) > least


class Observed(Machine):
    def perform(self, action):
        if isinstance(action, Send) and isinstance(action.item, Pace):
            self.paces.append((action.peer, action.item.bytes_per_second))
        super().perform(action)


def test_only_an_upload_to_a_hub_is_paced_and_it_stays_ahead_of_the_download():
    peers, download = 16, 5e6
    world = World(1, Rules(4, 4.0, 800, 8.0, 40.0, min_peers=peers), payload_bytes=8 * PIECE_BYTES)
    hub = world.add(Hardware(upload=1e9, download=1e9), trains=False)
    me = world.add(Hardware(4, upload=1e6, download=download), kind=Observed)
    me.paces = []
    for _ in range(peers - 1):
        world.add(Hardware(4, upload=1e6, download=download))
    world.run(lambda: world.round >= 2)
    me.paces.clear()
    world.run(lambda: world.round >= 4)

    paced, paces = zip(*me.paces, strict=True)
    assert set(paced) == {hub.identity.key} and paces[-1] is None
    assert min(filter(None, paces)) == pytest.approx(1.3 * download / (peers - 1), rel=0.25)


class Counted(Machine):
    def perform(self, action):
        if isinstance(action, Send):
            self.sent[type(action.item)] += 1
        super().perform(action)


def test_a_subscriber_asks_for_nothing_and_is_sent_nothing_while_it_is_behind():
    world, _, _ = home_swarm()
    world.run(lambda: world.round >= 1)
    peer = world.add(
        Hardware(batch_seconds=4, upload=1e6, download=1e7),
        kind=type("Mine", (Counted,), {"sent": Counter()}),
    )
    world.run(lambda: peer.round >= 3)
    peer.sent.clear()
    world.run(lambda: peer.round >= 6)
    assert peer.sent[Want] == 0

    peer.pause()
    before = world.network.ports[peer].received
    world.run(lambda: world.round >= 12)
    assert world.network.ports[peer].received - before < 4 * PEERS * PAYLOAD


def test_an_update_that_is_streamed_unasked_ends_the_link():
    world, _, (first, second, *_) = home_swarm()
    world.run(lambda: second.identity.key in first.core.view().neighbours)

    first.handle(events.Received(second.identity.key, Streamed(bytes(32), b"record")))

    assert second.identity.key not in first.core.view().neighbours


def test_one_pause_of_a_good_hub_does_not_drive_its_peers_away():
    rules = Rules(16, 4.0, 800, 2.0, 40.0, min_peers=12)
    world = World(1, rules, payload_bytes=20_000)
    hub = world.add(FAST, trains=False)
    peers = [world.add(Hardware(batch_seconds=4)) for _ in range(12)]
    world.run(lambda: world.round >= 4)
    hub.perform = lambda action: (
        isinstance(getattr(action, "item", None), Stream) or Machine.perform(hub, action)
    )
    world.run(lambda: world.round >= 5)
    del hub.perform
    world.run(lambda: world.round >= 7)
    before = [world.network.ports[peer].sent for peer in peers]
    world.run(lambda: world.round >= 12)

    sent = [world.network.ports[peer].sent - start for peer, start in zip(peers, before, strict=True)]
    assert max(sent) < 5 * 3 * 20_000, "gossip would take about eleven payloads a round"
