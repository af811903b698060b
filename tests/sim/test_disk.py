"""The log keeps to its share of the disk, at any size of swarm."""

import pytest

from distro_swarm.core import jobs
from distro_swarm.core.config import Config
from distro_swarm.protocol import reports
from distro_swarm.protocol.limits import MIB
from distro_swarm.sim.machine import Machine
from distro_swarm.sim.world import share_landed
from distro_swarm.store.log import stored_bytes
from tests.sim.builders import notices, said, world_of

PAYLOAD = 10_000  # so that it goes through the hub


def limited(updates, payload=200):
    return Config(True, log_limit=updates * stored_bytes(payload))


def test_24_peers_do_not_take_a_node_past_its_limit():
    world, _ = world_of(23, 14, checkpoint_every=100, patience_seconds=6.0, sizes={"payload_bytes": PAYLOAD})
    nodes, most = [world.add(config=limited(104, PAYLOAD), trains=trains) for trains in (True, False)], []
    world.run(lambda: most.extend(node.log.updates for node in nodes) or world.round == 14)
    applied = world.finish()

    assert max(most) <= 104 < len(applied) / 3
    assert share_landed(nodes[:1], applied) == 1


def test_receipts_count_towards_the_limit():
    sizes = []
    for receipt_tokens in (0, 16):
        world, _ = world_of(2, 4, token_cap=2_048, receipt_tokens=receipt_tokens)
        world.finish()
        log = next(iter(world.machines.values())).log
        sizes.append(log.stored_bytes / log.updates)

    assert sizes[1] > sizes[0] + 4_000


def test_a_joiner_replays_more_log_than_it_can_hold():
    world, _ = world_of(4, 70, checkpoint_every=100, sizes={"weight_bytes": MIB, "is_seeded": True})
    world.run(lambda: world.round >= 50)
    peer, most = world.add(config=limited(32)), []
    world.run(lambda: most.append(peer.log.updates) or peer.has_finished)
    world.finish()

    assert max(most) <= 32 and said(peer, reports.RoundDone)[0].round == 1 and said(peer, reports.Landed)


def test_a_limit_that_no_round_fits_is_named():
    world, _ = world_of(6, 10**6)
    peer = world.add(config=limited(4))
    world.run_for(30)

    assert "Raise --max-disk" in notices(peer)["disk_limit"]


class CountsLoads(Machine):
    loads = 0

    def perform(self, action):
        self.loads += isinstance(action, jobs.Load)
        super().perform(action)


@pytest.mark.parametrize(("copies", "loads"), [(2, 1), (1, 2)])
def test_two_copies_of_the_weights_undo_several_rounds(copies, loads):
    world, _ = world_of(3, 40, sizes={"weight_bytes": MIB}, patience_seconds=30.0)
    peer = world.add(config=Config(True, undo_bytes=copies * MIB), kind=CountsLoads)
    world.run(lambda: world.round >= 11)
    world.network.split({peer: 1})
    parted = peer.round
    world.run(lambda: peer.round >= parted + 3)
    world.network.split({})
    world.finish()

    assert min(one.round for one in said(peer, reports.Reorg)) <= parted + 1 and peer.loads == loads
