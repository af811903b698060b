"""Runs that admit by work, and receipts and final seals in invite-only ones."""

import pytest
from msgspec.structs import replace

from distro_swarm.core.config import Config
from distro_swarm.core.events import Received
from distro_swarm.protocol.changes import Settings
from distro_swarm.protocol.identity import peer_id
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.messages import Applying, Subscribe
from distro_swarm.protocol.reports import Admitted, Probation, Reorg
from distro_swarm.protocol.work import Trial
from distro_swarm.sim import faulty
from distro_swarm.sim.machine import SAMPLE_TOKENS, Hardware, Machine
from distro_swarm.sim.world import World

RULES = Rules(10_000, 2, 128 * SAMPLE_TOKENS, 0.5, 5, audits=True, by_work=True, receipt_tokens=SAMPLE_TOKENS)
INVITED = Hardware(is_invited=True)


class Subscribed(Machine):
    subscribers = frozenset()

    def handle(self, event):
        if isinstance(event, Received) and event.message == Subscribe(True):
            self.subscribers |= {event.peer}
        super().handle(event)


def founded(seed=0, members=3, rules=RULES, rounds=24):
    world = World(seed, rules)
    host = world.add(INVITED, trains=False)
    peers = [world.add(INVITED) for _ in range(members)]
    world.run(lambda: world.round >= rounds)
    return world, host, peers


def standing(machine):
    return machine.core.view().head.standing


def said(machine, kind):
    return [report for _, report in machine.reports if isinstance(report, kind)]


def is_admitted(machine, watcher):
    return machine.identity.key in standing(watcher).worker_by_key


def test_strangers_are_admitted_with_the_host_down_and_count_only_from_then():
    world, host, peers = founded()
    host.crash()
    quick, slow = (world.add(Hardware(batch_seconds=seconds), via=peers[:1]) for seconds in (1, 16))

    world.run(lambda: is_admitted(quick, peers[0]) and is_admitted(slow, peers[0]), 90)
    world.run_for(20)

    admitted = {one.peer_id: one.round for one in said(peers[0], Admitted)}
    for one in (quick, slow):
        key = one.identity.key
        rounds = [
            block.round
            for block in peers[0].core.view().chain
            for update in block.updates
            if update.author == key
        ]
        assert min(rounds) > admitted[peer_id(key)] >= 24 + said(one, Probation)[-1].needed
    weights = [standing(peers[0]).worker_by_key[one.identity.key].weight for one in (quick, slow)]
    assert weights[0] > 6 * weights[1]


@pytest.mark.parametrize("real_share", [0, 0.125])
def test_an_applicant_that_trains_on_a_part_is_refused_although_a_faulty_member_vouches(real_share):
    world, _, peers = founded(members=4, rounds=1)
    kind = type("Partial", (faulty.Pretender,), {"real_share": real_share})
    world.add(INVITED, kind=type("Accomplice", (faulty.Pretender,), {"real_share": 1}))
    cheat = world.add(kind=kind)

    world.run(
        lambda: any(one.vouch.applicant == cheat.identity.key for one in standing(peers[0]).approvals), 60
    )
    world.run_for(40)

    assert not said(peers[0], Admitted)


def test_a_crowd_that_does_no_work_neither_slows_the_run_nor_keeps_a_newcomer_out():
    world, host, peers = founded()
    for _ in range(14):
        world.add(kind=faulty.Idler, via=[host, peers[0]])
    newcomer, first, started = world.add(), world.round, world.clock.now

    world.run(lambda: is_admitted(newcomer, host), 90)

    assert (world.round - first) / (world.clock.now - started) > 0.9
    assert [one.peer_id for one in said(host, Admitted)] == [peer_id(newcomer.identity.key)]
    inbound = [key for key, link in peers[0].core.view().neighbours.items() if not link.outbound]
    assert sum(not world.machines[key].is_honest for key in inbound) <= 8


@pytest.mark.parametrize(
    "rules", [RULES, replace(RULES, by_work=False, invite_only=True, faults=1)], ids=["work", "invite"]
)
def test_a_member_that_turns_to_claiming_twice_its_work_is_soon_excluded(rules):
    world, host, _ = founded(rules=rules, members=4, rounds=1)
    cheat = world.add(
        INVITED, kind=type("Sleeper", (faulty.Pretender,), {"real_share": 0.5, "honest_rounds": 50})
    )
    world.add(INVITED, kind=faulty.Slanderer)

    world.run(lambda: world.round >= 66)

    [bar] = standing(host).bars
    assert (bar.key, bar.reason) == (cheat.identity.key, "unassigned") and bar.round > 50


def test_a_trial_that_overstates_its_stamp_costs_its_sender_the_link():
    world, host, _ = founded(rounds=1)
    stranger = world.add()
    world.run_for(1)
    trial = stranger.identity.sign(Trial(world.manifest.id, bytes(32), host.round + 2, 1, b"", 0, 40))
    assert stranger.identity.key in host.core.view().neighbours

    host.handle(Received(stranger.identity.key, Applying(trial)))

    assert stranger.identity.key not in host.core.view().neighbours


def test_the_host_closes_admission_and_still_invites_and_revokes():
    world, host, peers = founded()
    world.order("set", settings=Settings(is_closed=True))
    world.order("revoke", target=peers[2].identity.key)
    stranger, guest = world.add(), world.add(INVITED)
    world.run_for(30)
    assert [is_admitted(one, host) for one in (stranger, guest, peers[2])] == [False, True, False]

    world.order("set", settings=Settings(is_closed=False))

    world.run(lambda: is_admitted(stranger, host), 60)


def test_a_minority_cannot_rewrite_the_chain_with_a_heavier_one_made_apart():
    """Its rounds cost it nothing, so on its own chain it soon outweighs everyone."""
    world, host, peers = founded(members=4, rounds=1)
    forker = world.add(INVITED, kind=faulty.Faulty)
    world.run(lambda: world.round >= 30)
    ledger, tip = forker._ledger, forker._ledger.head
    world.run_for(6)

    for _ in range(200):
        tip = forker._seal(tip, [forker._invent(tip, tip.round + 1, RULES.token_cap)])
    assert tip.rank > ledger.head.rank
    forker._advertise(tip)
    world.run_for(30)

    assert host.round < 100 and max(one.round for one in peers) < 100
    assert world.round > 55


@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_member_cannot_waste_work_by_sealing_old_rounds_again(is_first_release):
    rules = Rules(
        60, 2, 128, 0.5, 5, invite_only=True, faults=1, checkpoint_updates=0 if is_first_release else 999
    )
    world, host, _ = founded(rules=rules, rounds=1)
    world.add(kind=faulty.Resealer)

    world.finish()

    reached, deepest = 0, 0
    for _, report in host.reports:
        deepest = max(deepest, reached - report.round) if isinstance(report, Reorg) else deepest
        reached = getattr(report, "round", reached)
    assert (deepest > 2) == is_first_release


@pytest.mark.parametrize("apart", [1, 2])
def test_a_split_network_still_heals(apart):
    world, _, peers = founded(members=4, rules=replace(RULES, rounds=90))
    world.network.split(dict.fromkeys(peers[:apart], 1))
    world.run_for(30)
    world.network.split({})

    world.finish()

    assert all(one.has_finished for one in peers)


def test_a_strangers_offer_to_be_a_hub_is_taken_up_once_it_is_admitted():
    world = World(0, RULES, payload_bytes=10_000)
    host = world.add(INVITED, trains=False)
    peers = [world.add(INVITED) for _ in range(3)]
    world.run(lambda: world.round >= 24)
    host.crash()
    offering = world.add(via=peers, kind=Subscribed, config=Config(True, hub=True))

    world.run_for(10)
    assert not is_admitted(offering, peers[0]) and not offering.subscribers
    world.run(lambda: is_admitted(offering, peers[0]), 90)
    world.run_for(10)

    assert offering.subscribers == {one.identity.key for one in peers}
