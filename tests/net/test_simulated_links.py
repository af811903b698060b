"""The simulator's links obey the core's admission and the scheduler, as real ones do."""

import pytest

from distro_swarm.core.events import Tick
from distro_swarm.net import overlay
from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.net.neighbours import Dial, Send
from distro_swarm.protocol.limits import MAX_QUEUED_REPLIES
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.messages import GetCheckpoint, Offer, Seals
from distro_swarm.sim.machine import Machine
from distro_swarm.sim.world import World

RULES = Rules(3, 1.0, 800, 1.0, 60.0)


def links_of(machine):
    return machine.core.view().neighbours


@pytest.mark.parametrize("step", [1, -1])
def test_two_nodes_that_dial_each_other_at_once_both_keep_the_lower_keys_link(step):
    world = World(1, RULES)
    low, high = sorted((world.add(trains=False) for _ in range(2)), key=lambda one: one.identity.key)
    for one, target in ((low, high), (high, low))[::step]:
        one.perform(Dial(target.identity.key, ()))
    world.run_for(1)

    assert [link.outbound for one in (low, high) for link in links_of(one).values()] == [True, False]


def test_a_full_node_refers_a_newcomer_to_its_neighbours(monkeypatch):
    monkeypatch.setitem(overlay.MAX_LINKS, "bootstrap", 1)
    world = World(1, RULES)
    host, first = world.add(trains=False), world.add()
    world.run(lambda: bool(links_of(host)))
    world.run_for(1)
    second = world.add()

    world.run(lambda: first.identity.key in links_of(second), 5)
    assert list(links_of(host)) == [first.identity.key]


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_node_keeps_to_its_users_cap(direction):
    world = World(1, RULES, weight_bytes=2_000_000)
    host, peer = world.add(trains=False), world.add()
    capped = host if direction == "upload" else peer
    world.network.ports[capped].scheduler = LinkScheduler(**{f"max_{direction}": 100_000})
    world.run(lambda: bool(peer.published))

    assert 18 < world.clock.now < 26


class Counting(Machine):
    offers = 0

    def perform(self, action):
        self.offers += isinstance(action, Send) and isinstance(action.item, Offer)
        super().perform(action)


@pytest.fixture
def pair():
    world = World(1, RULES)
    host, other = world.add(trains=False, kind=Counting), world.add(trains=False)
    world.run_for(5)
    return world, host, other


def test_a_demanding_neighbour_is_served_slowly(pair):
    world, host, other = pair
    for _ in range(100):
        other.perform(Send(host.identity.key, GetCheckpoint()))
    world.run_for(5)

    assert 10 < host.offers < 16, "two a second, after a burst of four"


def test_a_link_that_overflows_ends(pair):
    _, host, other = pair
    assert links_of(host)
    for _ in range(MAX_QUEUED_REPLIES + 1):
        host.perform(Send(other.identity.key, Seals(())))
    host.handle(Tick())

    assert not links_of(host)
