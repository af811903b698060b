"""What crosses a home link besides updates, and how a joiner gets to the head."""

import pytest

from distro_swarm.core import chores, events
from distro_swarm.core.config import Config
from distro_swarm.protocol import reports
from distro_swarm.protocol.limits import CHUNK_BYTES, MIB
from distro_swarm.protocol.manifest import Rules
from distro_swarm.sim import world as worlds
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.world import World, share_landed
from tests.sim.builders import notices, said, world_of

PAYLOAD, WEIGHTS = 20_000, 8 * MIB
SIZES = {"payload_bytes": PAYLOAD, "weight_bytes": WEIGHTS}


def port(machine):
    return machine.world.network.ports[machine]


def checkpoint_rounds(machine):
    return [one.round for one in machine.core.view().checkpoints]


def test_a_bootstrap_works_out_checkpoints_and_alone_serves_them():
    world, peers = world_of(3, 60, sizes=SIZES)
    host = world.running[0]
    world.run(lambda: world.round >= 45)
    late = world.add(via=peers[:1])
    world.finish()

    updates = {peer: len(said(peer, reports.Published)) * PAYLOAD for peer in (*peers, late)}
    assert max(port(peer).sent / updates[peer] for peer in peers) < 1.3
    assert port(host).received < 1.2 * sum(updates.values())
    assert checkpoint_rounds(host)[-2:] == [50, 60]


class CannotReplay(Machine):
    def perform(self, action):
        if isinstance(action, chores.Replay):
            self.later(0, self.handle, chores.Replayed(None, "it has no memory"))
        else:
            super().perform(action)


@pytest.mark.parametrize(("kind", "seconds"), [(CannotReplay, 0.02), (Machine, 6.0)])
def test_a_bootstrap_that_cannot_keep_up_fetches_checkpoints(kind, seconds):
    world, _ = world_of(2, 10**6, staleness=4, checkpoint_every=5)
    slow = world.add(Hardware(apply_seconds=seconds), trains=False, kind=kind)
    world.run(lambda: world.round >= 200)

    assert max(checkpoint_rounds(slow)) > 200 - 70, "replaying alone, it would be near round 35"


class FlipsABit(Machine):
    def perform(self, action):
        if (
            isinstance(action, chores.Replay)
            and action.rounds[0].round == 11
            and "repairing" not in notices(self)
        ):
            action = chores.Replay(action.weights, action.rounds[1:])
        super().perform(action)


def test_a_bootstrap_replaces_a_checkpoint_that_the_peers_do_not_name():
    world, _ = world_of(3, 60)
    faulty = world.add(trains=False, kind=FlipsABit)
    world.finish()  # which checks its last checkpoint

    assert "repairing" in notices(faulty) and "repairing" not in notices(world.running[0])


def test_checkpoints_come_sooner_when_the_log_grows_fast():
    world, peers = world_of(6, 30, checkpoint_every=100, checkpoint_updates=40)
    written = set()
    world.run(lambda: written.update(checkpoint_rounds(peers[0])) or world.round >= 29)

    totals = {done.round: done.updates for done in said(peers[0], reports.RoundDone)}
    assert [totals[at] // 40 for at in sorted(written)[1:]] == [1, 2, 3, 4]
    assert all(totals[at] % 40 < 6 for at in written - {0})


@pytest.mark.parametrize(("away", "jumps"), [(30, False), (140, True)])
def test_a_peer_that_returns_takes_the_cheaper_of_the_log_and_a_checkpoint(away, jumps):
    world, (*_, peer) = world_of(4, 10**6, sizes=SIZES | {"weight_bytes": 4 * MIB})
    world.run(lambda: world.round >= 12)
    peer.crash()
    world.run(lambda: world.round >= 12 + away)
    before, head = port(peer).received, world.round
    peer.start()
    world.run(
        lambda: (
            peer.round > head and peer.core.view().position.block.round > head
            if peer.core.view().position
            else False
        )
    )

    assert port(peer).received - before < 1.25 * min(4 * MIB, 3 * away * PAYLOAD)
    assert (peer.log.root.round > 0) == jumps


@pytest.mark.parametrize("rounds", [0, 30])
def test_first_weights_from_a_seed_are_not_downloaded(rounds):
    world, _ = world_of(2, 10**6, sizes=SIZES | {"is_seeded": True})
    world.run(lambda: world.round >= rounds)
    peer = world.add()
    world.run(lambda: said(peer, reports.Landed))

    assert port(peer).received < WEIGHTS / 4


@pytest.mark.parametrize("has_hub", [True, False])
def test_a_joiner_catches_up_when_updates_take_most_of_its_downlink(has_hub):
    peers, payload, weights, seconds = 4, 70_000, 16 * CHUNK_BYTES, 2.0
    rules = Rules(10**6, seconds, 800, 4.0, 30.0, checkpoint_updates=weights // 2 // payload)
    world = World(1, rules, payload_bytes=payload, weight_bytes=weights)
    config = Config(True, log_bytes=3 * weights)
    host = world.add(
        Hardware(upload=1e8), trains=False, config=Config(False, hub=True, log_bytes=8 * weights)
    )
    others = [world.add(Hardware(seconds), config=config) for _ in range(peers)]
    world.run(lambda: world.round >= 20)
    if not has_hub:
        host.crash()
    download, began = peers * payload / seconds / 0.8, world.clock.now
    joiner = world.add(Hardware(seconds, download=download), via=others[:1], config=config)
    before = [(port(one).sent, len(one.published)) for one in others]
    world.run(lambda: said(joiner, reports.Landed))

    uploads = [
        (port(one).sent - sent) / (len(one.published) - count) / payload
        for one, (sent, count) in zip(others, before, strict=True)
    ]
    assert not has_hub or max(uploads) < 1.2, "its backlog is not the hub's fault"
    # The checkpoint, and up to half as much log, must come through the fifth of the link that is left.
    assert world.clock.now - began < (2.25 if has_hub else 3.5) * weights / (0.2 * download)
    assert sum(isinstance(one, reports.Reorg) for _, one in joiner.reports) == 0


def test_shards_that_wait_their_turn_at_a_slow_source_are_not_given_up(monkeypatch):
    monkeypatch.setattr(worlds, "SHARD_BYTES", 4 * MIB)
    world = World(1, Rules(10, 2.0, 800, 1.0, 10.0, min_peers=2), shards=16)
    world.add(Hardware(upload=5e6 / 8), trains=False)
    peer, stalled = world.add(config=Config(True, shard_bytes=10**9)), set()
    world.run_for(1)
    peer.handle(events.ShardsNeeded(world.manifest.shards))
    world.run(
        lambda: stalled.update(peer.core.view().stalled) or all(map(peer.blobs.has, world.manifest.shards))
    )

    assert not stalled


@pytest.mark.parametrize("peers", [3, 9])
def test_more_peers_give_more_steps_of_the_same_size(peers):
    rules = Rules(20, 60.0, 80_000, 2.0, 100.0, min_peers=peers, batch_tokens=60_000)
    world = World(1, rules)
    world.add(trains=False)
    machines = [world.add(Hardware(batch_seconds=40 * (1 + n % 3), micro_batches=800)) for n in range(peers)]
    applied = world.finish()

    at = {
        done.round: (when, done.tokens)
        for when, done in machines[0].reports
        if isinstance(done, reports.RoundDone)
    }
    speed = sum(rules.token_cap / machine.hardware.batch_seconds for machine in machines)
    assert (at[20][1] - at[8][1]) / 12 == pytest.approx(rules.batch_tokens, rel=0.05)
    assert (at[20][0] - at[8][0]) / 12 == pytest.approx(rules.batch_tokens / speed, rel=0.1)
    assert share_landed(machines, applied) == 1


def test_a_round_is_sealed_once_its_batch_has_arrived():
    def seconds(batch_tokens):
        rules = Rules(1, 60.0, 800, 20.0, 100.0, batch_tokens=batch_tokens)
        world = World(1, rules)
        world.add(trains=False)
        for _ in range(2):
            world.add(Hardware(micro_batches=1))
        world.run(lambda: world.round == 1)
        return world.clock.now

    assert seconds(1_600) < 10 < 20 < seconds(1_601)


def test_one_slow_peer_costs_the_others_nothing():
    def seconds(slow_peers):
        world, peers = world_of(3, 80, round_seconds=20.0, patience_seconds=40.0, grace_seconds=2.0)
        for peer in peers:
            peer.hardware.apply_seconds = 0.1
        slow = [world.add(Hardware(batch_seconds=10, apply_seconds=0.5)) for _ in range(slow_peers)]
        applied = world.finish()
        assert share_landed(peers + slow, applied) == 1
        at = {done.round: when for when, done in peers[0].reports if isinstance(done, reports.RoundDone)}
        return at[80] - at[10]

    assert seconds(1) < 1.02 * seconds(0)
