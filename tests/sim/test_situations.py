"""What the random seeds do not measure: who waits, whose work counts, and what it costs."""

import pytest

from distro_swarm.core.config import Config
from distro_swarm.net.overlay import DEGREE
from distro_swarm.protocol import reports
from distro_swarm.protocol.limits import MIB
from distro_swarm.sim.faulty import Withholder
from distro_swarm.sim.machine import Hardware
from distro_swarm.sim.world import SHARD_BYTES, share_landed
from tests.sim.builders import notices, said, world_of


def seconds_per_round(machine):
    times = {report.round: at for at, report in machine.reports if isinstance(report, reports.RoundDone)}
    return (times[max(times)] - times[10]) / (max(times) - 10)


def test_a_healthy_swarm_loses_no_work_and_is_never_idle():
    world, peers = world_of(4)
    assert share_landed(peers, world.finish()) == 1
    assert seconds_per_round(peers[0]) < 1.08 * peers[0].hardware.batch_seconds


def test_applying_while_training_hides_the_time_that_it_takes():
    def pace(is_beside):
        world, _ = world_of(0)
        hardware, config = Hardware(apply_seconds=0.4), Config(True, applies_while_training=is_beside)
        peers = [world.add(hardware, config=config) for _ in range(3)]
        assert share_landed(peers, world.finish()) == 1
        return seconds_per_round(peers[0])

    assert pace(True) < 0.85 * pace(False)


def test_updates_that_stop_landing_count_against_a_peer():
    world, peers = world_of(2)
    applied = world.finish()
    own = [name for _, name in peers[0].published]

    assert share_landed(peers[:1], [name for name in applied if name not in own[3:]]) < 0.06


def test_a_slow_machine_counts_and_holds_nobody_up():
    plain, usual = world_of(3)
    plain.finish()
    world, peers = world_of(3)
    slow = world.add(Hardware(batch_seconds=10, apply_seconds=0.2))

    assert share_landed([slow], world.finish()) >= 0.9
    assert seconds_per_round(peers[0]) < 1.05 * seconds_per_round(usual[0])


def test_a_slow_uplink_counts_and_holds_nobody_up():
    world, peers = world_of(3, sizes={"payload_bytes": 100_000})
    slow = world.add(Hardware(batch_seconds=10, upload=60_000))

    assert share_landed(peers, applied := world.finish()) >= 0.95
    assert share_landed([slow], applied) > 0.5
    assert seconds_per_round(peers[0]) < 1.25


def test_a_machine_too_slow_to_count_is_told_why():
    world, _ = world_of(2, staleness=4)
    slow = world.add(Hardware(batch_seconds=80))
    world.finish()

    assert "one batch takes this machine" in notices(slow)["too_slow"]


def test_withheld_payloads_cost_the_others_little():
    world, peers = world_of(3)
    world.add(kind=Withholder)

    assert share_landed(peers, world.finish()) >= 0.95
    assert seconds_per_round(peers[0]) < 1.5


def test_a_download_may_take_many_rounds_and_lose_its_sources():
    world, peers = world_of(3, 150, sizes={"weight_bytes": 4 * MIB}, staleness=4)
    world.run(lambda: world.round > 30)
    joiner = world.add(Hardware(download=100_000), via=peers[:1])
    world.run_for(12)
    peers[0].crash(silently=True)
    world.run_for(12)
    joiner.crash()
    joiner.start()

    applied = world.finish()

    assert said(joiner, reports.RoundDone)[0].round <= 31
    assert world.network.ports[joiner].received < 1.5 * 4 * MIB
    assert share_landed([joiner], applied) > 0.9


def test_a_replica_that_replays_slowly_skips_ahead_by_checkpoints():
    world, _ = world_of(2, 150, staleness=4)
    slow = world.add(Hardware(apply_seconds=4))
    world.finish()

    assert slow.has_finished and len(said(slow, reports.RoundDone)) < 75


def test_of_two_replicas_that_differ_the_corrupt_one_changes():
    world, (healthy, corrupt) = world_of(2)
    world.run(lambda: world.round >= 19)
    corrupt.model.state = bytes(range(32))

    world.finish()

    assert "rebuilt" in notices(corrupt)["repaired"]
    assert "another peer's" in notices(healthy)["repaired"]


def test_disk_use_stays_bounded():
    world, _ = world_of(1, 200, sizes={"payload_bytes": 20_000, "weight_bytes": MIB // 2}, staleness=4)
    peer = world.add(config=Config(trains=True, log_bytes=MIB))
    most = 0

    def is_over():
        nonlocal most
        most = max(most, peer.log.updates * 21_000)
        return peer.has_finished

    world.run(is_over)

    assert most < 2.2 * MIB, "of 8 MB in all"
    assert len(list(peer.blobs.all_chunks())) <= 3 * 3


def test_the_halves_of_a_large_swarm_find_each_other_again():
    world, peers = world_of(23, 12, round_seconds=20.0, grace_seconds=2.0, patience_seconds=60.0)
    for peer in peers:
        peer.hardware.batch_seconds = 20
    world.run(lambda: world.round >= 2)
    opened = [sum(link.outbound for link in peer.core.view().neighbours.values()) for peer in peers]
    assert max(opened) <= DEGREE + 3, "its join address and a probe or two come on top"
    next(iter(world.machines.values())).crash()
    world.network.split({peer: number % 2 for number, peer in enumerate(peers)})
    world.run_for(70)
    world.network.split({})

    world.finish()

    assert all(peer.has_finished for peer in peers)


def test_data_outlives_the_bootstrap_and_a_small_cache_stays_small():
    world, peers = world_of(2, sizes={"shards": 12})
    world.run(lambda: all(map(peers[0].blobs.has, world.manifest.shards)))
    next(iter(world.machines.values())).crash()
    joiner = world.add(via=peers, config=Config(True, shard_bytes=3 * SHARD_BYTES))

    assert share_landed([joiner], world.finish()) > 0.95
    assert len(joiner.trained_on) > 8 and sum(map(joiner.blobs.has, world.manifest.shards)) <= 3


def test_a_peer_with_no_data_says_so_and_trains_once_a_node_has_it():
    world, _ = world_of(0, 20, sizes={"shards": 2})
    host = next(iter(world.machines.values()))
    shards = list(map(host.blobs.read, world.manifest.shards))
    for shard in world.manifest.shards:
        host.blobs.delete(shard, sparing=())
    peer = world.add()
    world.run(lambda: "no_data" in notices(peer))
    assert not peer.published
    for shard in shards:
        host.blobs.put(shard)

    assert share_landed([peer], world.finish()) == 1


@pytest.mark.parametrize("joins_at", [10, 24])
def test_a_joiner_does_not_undo_the_work_of_a_lone_trainer(joins_at):
    world, (lone,) = world_of(1, 24, faults=1, sizes={"weight_bytes": MIB, "is_seeded": True})
    world.run(lambda: world.round >= joins_at)
    world.add()
    world.finish()

    assert all(undone.round >= joins_at for undone in said(world.running[0], reports.Reorg))
    assert len(said(lone, reports.Landed)) >= 24
