"""With `round_payloads`, a peer's download and disk do not grow with the swarm."""

import pytest

from distro_swarm.core.config import Config
from distro_swarm.protocol import reports
from distro_swarm.protocol.manifest import Rules
from distro_swarm.sim.machine import Machine
from distro_swarm.sim.world import World, share_landed
from distro_swarm.store.log import stored_bytes
from distro_swarm.train.runfile.rules import with_checkpoints
from tests.sim.builders import said

WHOLE, BUDGET = 200_000, 2


def world_with(peers, rounds, **options):
    rules = Rules(rounds, 3.0, 800, 2.0, 12.0, min_peers=peers, checkpoint_every=5, round_payloads=BUDGET)
    world = World(1, rules, payload_bytes=WHOLE)
    world.add(trains=False, **options)
    return world, [world.add(**options) for _ in range(peers)]


def sizes_in(machine):
    return sorted(update.size for update in machine.core.view().head.updates)


@pytest.mark.parametrize("peers", [4, 16])
def test_the_download_stays_within_the_rounds_bytes(peers):
    world, machines = world_with(peers, 12)
    ports = [world.network.ports[machine] for machine in machines]
    world.run(lambda: world.round == 6)
    before = [port.received for port in ports]
    applied = world.finish()

    most = max(port.received - earlier for port, earlier in zip(ports, before, strict=True))
    assert 0.5 * BUDGET * WHOLE < most / 6 < 1.15 * BUDGET * WHOLE
    assert max(before) < 4 * BUDGET * WHOLE, "the first rounds are small, before the swarm's size is known"
    assert share_landed(machines, applied) == 1


def test_payloads_follow_the_swarm_as_it_grows_and_shrinks():
    world, (first, *others) = world_with(2, 10**6)
    world.run(lambda: world.round == 8)
    assert sizes_in(first) == [WHOLE] * 2

    others += [world.add() for _ in range(6)]
    world.run(lambda: world.round == 18)
    assert sizes_in(first) == [WHOLE // 4] * 8

    for machine in others:
        machine.crash()
    world.run(lambda: world.round == 28)
    assert sizes_in(first) == [WHOLE]


class SendsWholePayloads(Machine):
    def compute(self, job, tokens):
        return super().compute(type(job)(job.sample_seed, job.slot, ()), tokens)


def test_the_disk_is_counted_in_bytes_even_beside_a_peer_that_ignores_the_rule():
    limit = 64 * stored_bytes(WHOLE)
    world, machines = world_with(8, 24, config=Config(trains=True, log_limit=limit))
    world.add(kind=SendsWholePayloads)
    most = []
    world.run(lambda: most.append(machines[0].log.updates) or world.round == 24)

    assert max(most) > 64
    assert [len(said(machine, reports.Published)) > 20 for machine in machines] == [True] * 8
    assert share_landed(machines, world.finish()) == 1


def test_checkpoints_come_by_rounds_since_those_have_a_fixed_size():
    rules = with_checkpoints(Rules(1_000, 3.0, 800, 2.0, 12.0, round_payloads=32), 1_200_000_000, 2_800_000)
    assert (rules.checkpoint_every, rules.checkpoint_updates) == (26, 0)
