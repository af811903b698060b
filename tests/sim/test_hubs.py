"""Hubs spare home uplinks, and nothing depends on them."""

import pytest

from distro_swarm.net.neighbours import Send
from distro_swarm.protocol.limits import PIECE_BYTES
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.messages import Fresh
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.world import World, share_landed

PAYLOAD, PEERS, ROUNDS = 4 * PIECE_BYTES, 8, 12
FAST = Hardware(upload=1e8)


class Mute(Machine):
    """Offers to be a hub, takes the uploads and tells nobody."""

    def perform(self, action):
        if not (isinstance(action, Send) and isinstance(action.item, Fresh)):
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
    assert world.clock.now < 2 * 4 * ROUNDS + 40  # through the slow hub alone, a round would take 49 s
