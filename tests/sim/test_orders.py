"""Changes of settings, rollbacks and the dealing of samples, on the real core."""

from collections import Counter

import pytest

from distro_swarm.core import jobs
from distro_swarm.core.config import Config
from distro_swarm.core.replica.checkpoints import thinned
from distro_swarm.protocol import reports
from distro_swarm.protocol.changes import Rollback, Settings
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.scenario import Scenario
from distro_swarm.store.kept import kept_checkpoints
from tests.sim.builders import notices, said, world_of

DATA = {"sources": {"data": 30_000}}


def rollback_to(host, round_):
    [one] = [one for one in kept_checkpoints(host.log, host.blobs) if one.round == round_]
    return Rollback(one.round, one.seal, one.weights)


def states(peer):
    return {done.round: done.state for done in said(peer, reports.RoundDone)}


def test_orders_of_every_kind_break_no_promise_under_random_faults():
    kinds = set()
    for seed in (*range(12), 130, 146):  # the last two go back to the same round twice
        (scenario := Scenario(seed, with_orders=True)).play()
        kinds |= {
            one.kind for peer in scenario.world.machines.values() for one in said(peer, reports.OrderApplied)
        }
    assert kinds == {"set", "rollback", "add-data", "extend", "pause", "resume", "revoke", "successor"}


def test_new_settings_hold_from_one_round_on_every_replica_and_for_a_joiner():
    world, _ = world_of(0, 50, sizes=DATA)
    host, peers = world.running[0], [world.add(Hardware(batch_seconds=5.0)) for _ in range(3)]
    world.run(lambda: world.round >= 10)
    times = {"round_seconds": 6.0, "patience_seconds": 30.0}
    world.order("set", settings=Settings(token_cap=1_600, checkpoint_every=7, payload_bytes=100, **times))
    world.run_for(0.2)
    host.crash()
    world.run(lambda: world.round >= 35)
    late = world.add(Hardware(batch_seconds=5.0), via=peers[:1])
    world.finish()

    [order] = {said(peer, reports.OrderApplied)[-1] for peer in peers}
    after = [
        one for peer in (*peers, late) for one in said(peer, reports.Published) if one.slot > order.round + 2
    ]
    assert {one.bytes for one in after} == {100} and max(one.tokens for one in after) == 1_600, (
        "five seconds of work"
    )
    assert [one.round for one in kept_checkpoints(late.log, late.blobs)][-2:] == [49, 50]


@pytest.mark.parametrize("keeps_log", [True, False], ids=["from its own log", "from the swarm"])
def test_a_rollback_restores_the_weights_and_keeps_the_credit(keeps_log):
    world, _ = world_of(0, 70, sizes=DATA)
    host = world.running[0]
    peers = [world.add(config=Config(True, log_bytes=None if keeps_log else 1)) for _ in range(3)]
    world.run(lambda: world.round >= 45)
    back = rollback_to(host, 20)
    assert not any(peer.blobs.has(back.weights) for peer in peers)
    world.order("rollback", rollback=back)
    world.run_for(0.1 if keeps_log else 3)
    host.crash()

    applied = world.finish()

    [order] = {said(peer, reports.OrderApplied)[-1] for peer in peers}
    assert {states(peer)[order.round] for peer in peers} == {states(peers[0])[20]}
    bad = {
        name
        for peer in peers
        for (_, name), (job, _) in zip(peer.published, peer.batches, strict=True)
        if job.slot > 21 and not job.standing.rollback
    }
    assert bad and bad.isdisjoint(applied), "an update from before the rollback moved the weights after it"
    last = peers[0].log.checkpoints()[-1].checkpoint
    assert sum(one.updates for one in last.credits) == last.totals.updates > 3 * 65


def test_no_peer_carries_a_rollback_whose_weights_it_cannot_get():
    world, peers = world_of(2, 30, sizes=DATA)
    world.run(lambda: world.round >= 5)
    world.order("rollback", rollback=Rollback(3, bytes(32), bytes(range(32))))
    world.finish()
    assert not any(said(peer, reports.OrderApplied) for peer in peers)


class Diverging(Machine):
    """Between round 15 and a rollback, every batch gives NaN."""

    def _train(self, job, done, deadline):
        if job.slot < 15 or job.standing.rollback:
            super()._train(job, done, deadline)
        else:
            self.later(1, self.handle, jobs.Skipped("non_finite", ""))


def test_a_rollback_reaches_a_run_in_which_no_peer_can_make_an_update():
    world, _ = world_of(0, 30, sizes=DATA)
    host = world.running[0]
    for _ in range(2):
        world.add(kind=Diverging)
    world.run(lambda: "stalled" in notices(host))
    assert world.round == 14 and "distro-bootstrap set" in notices(host)["stalled"]
    world.order("rollback", rollback=rollback_to(host, 10))
    world.finish()


def test_a_bootstrap_keeps_checkpoints_at_thinning_intervals_and_from_before_its_log():
    world, _ = world_of(1, 120, checkpoint_every=2)
    archive = world.add(trains=False, config=Config(False, log_bytes=1, spare_checkpoints=5))
    world.finish()
    world.run_for(5)
    rounds = [one.round for one in kept_checkpoints(archive.log, archive.blobs)]
    assert 7 <= len(rounds) <= 8 and rounds[0] < 70 < archive.log.root.round


def test_thinning_keeps_each_age_within_a_factor_of_a_kept_one():
    kept = []
    for newest in range(100, 43_200, 100):
        kept = [*thinned([*kept, newest], {newest}, 16), newest]
    for age in (150, 500, 2_000, 8_000, 25_000):
        assert any(age <= newest - one <= 2.5 * age for one in [0, *kept]), kept


def samples_in_order(world):
    """Sources and positions, in the order in which they were trained on."""
    batches = [
        (at, job.hand.place(number, hash((peer.identity.key[0], job.slot))))
        for peer in world.machines.values()
        for (at, _), (job, count) in zip(peer.published, peer.batches, strict=True)
        for number in range(count)
    ]
    return [(at, span.source, position) for at, (span, position) in sorted(batches, key=lambda one: one[0])]


def test_under_joins_and_drops_at_most_2_percent_repeats_before_95_percent_is_seen():
    world, peers = world_of(4, 170, sizes=DATA)
    for round_ in range(8, 150, 8):
        world.run(lambda at=round_: world.round >= at)
        peers.pop(world.random.randrange(len(peers))).crash()
        peers.append(world.add(Hardware(batch_seconds=world.random.choice([1, 1, 3, 8]))))
    world.order("extend", 280)
    world.finish()

    seen, repeats = set(), 0
    for _, _, position in samples_in_order(world):
        if len(seen) < 0.95 * 30_000:
            repeats += position % 30_000 in seen
            seen.add(position % 30_000)
    assert len(seen) >= 0.95 * 30_000 and repeats <= 0.02 * 30_000, repeats


def test_a_mixture_follows_its_weights_before_and_after_a_change():
    world, peers = world_of(3, 50, sizes={"sources": {"a": 9_000, "b": 300}}, token_cap=128)
    world.run(lambda: world.round >= 22)
    changed_at = world.clock.now
    world.order("add-data", source=world.source("c", 5_000, world.running[0].blobs))
    world.order("set", settings=Settings(weights=(("a", 0.5), ("b", 0.0), ("c", 4.5))))
    world.finish()

    for is_before, wanted in ((True, [0.5, 0.5, 0]), (False, [0.1, 0, 0.9])):
        picked = [
            source
            for at, source, _ in samples_in_order(world)
            if (at < changed_at if is_before else at > changed_at + 5)
        ]
        assert [Counter(picked)[source] / len(picked) for source in range(3)] == pytest.approx(
            wanted, abs=0.02
        )
    assert "data_added" in notices(peers[0])
