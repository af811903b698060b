"""The table of transitions, and the paths that simulated nodes take through it, as their logs tell them."""

import logging
from logging.handlers import BufferingHandler

import pytest

from distro_swarm.core import jobs
from distro_swarm.core.config import Config
from distro_swarm.net.catch_up import TRANSITIONS, CatchUp, Chain, Links, Trigger, Weights
from distro_swarm.protocol import reports
from distro_swarm.protocol.limits import MIB
from distro_swarm.sim import machine
from distro_swarm.sim.faulty import Censor
from distro_swarm.sim.machine import Hardware, Machine
from tests.sim.builders import notices, said, world_of

LOGGER = logging.getLogger("distro_swarm")


@pytest.fixture(autouse=True)
def at_info(caplog):
    caplog.set_level(logging.INFO, LOGGER.name)


class Logged(Machine):
    """Keeps its own records apart from those of the other machines."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.handler, self.jobs = BufferingHandler(10**9), []

    def handle(self, event):
        LOGGER.addHandler(self.handler)
        try:
            super().handle(event)
        finally:
            LOGGER.removeHandler(self.handler)

    def perform(self, action):
        if isinstance(action, jobs.Job):
            self.jobs.append((type(action), self.core.view().is_training))
        super().perform(action)

    @property
    def lines(self):
        return [record.getMessage() for record in self.handler.buffer]

    def path(self, part):
        """The states that one part has entered."""
        steps = [line for line in self.lines if line.startswith(f"{part}: ")]
        return [step.partition(" -> ")[2].partition(", because")[0] for step in steps]


def reachable(start):
    found = {start}
    while more := {new for (old, _), new in TRANSITIONS.items() if old in found} - found:
        found |= more
    return found


@pytest.mark.parametrize("steady", [Links.SYNCED, Chain.FOLLOWING, Weights.LOADED])
def test_every_state_can_be_reached_and_left_for_the_steady_one(steady):
    states = set(type(steady)) - {Weights.ARCHIVING, Weights.FETCHING}
    assert all(reachable(state) == states for state in states)


def test_a_bootstrap_stays_an_archive():
    first = CatchUp(0.0, trains=False).state.weights
    assert reachable(first) == reachable(Weights.FETCHING) == {Weights.ARCHIVING, Weights.FETCHING}


def test_a_late_joiner_jumps_once_and_then_follows():
    world, _ = world_of(2, 10**6, staleness=4)
    world.run(lambda: world.round >= 25)
    joiner = world.add(kind=Logged)
    world.run(lambda: said(joiner, reports.Landed))

    assert joiner.path("links") == ["synced"]
    assert joiner.path("chain") == ["jumping", "jumped", "following"]
    assert joiner.path("weights") == ["loaded"]
    assert any(line.startswith("Switched to a chain of 20 rounds") for line in joiner.lines)


def test_a_download_that_outlasts_many_checkpoints_is_not_started_again():
    world, _ = world_of(2, 10**6, staleness=4, checkpoint_every=4, sizes={"weight_bytes": 2 * MIB})
    world.run(lambda: world.round >= 12)
    joiner = world.add(Hardware(download=70_000), kind=Logged)
    world.run(lambda: said(joiner, reports.Landed), 120)

    assert world.round > 12 + 2 * 8
    assert joiner.path("chain") == ["jumping", "jumped", "following"]


def test_a_node_that_loses_its_links_says_why_and_waits_before_it_seals_alone():
    world, _ = world_of(1, 10**6)
    peer = world.add(kind=Logged)
    world.run(lambda: said(peer, reports.Landed))
    world.network.split({peer: 1})
    world.run(lambda: peer.core.view().catch_up.links is Links.ALONE)
    alone_at = peer.round
    world.run_for(8)
    assert peer.round == alone_at
    world.run_for(4)

    assert peer.round > alone_at
    assert peer.path("links") == ["synced", "alone", "synced"]
    assert f"links: alone -> synced, because {Trigger.WAITED}" in peer.lines
    for other in list(world.machines.values())[:2]:
        assert f"Dropped {other.identity.peer_id}: it went silent" in peer.lines


def test_a_node_that_starts_alone_waits_before_it_trains():
    world, (peer,) = world_of(1, 10**6, checkpoint_every=1000)
    world.run(lambda: peer.core.view().position)
    peer.crash()
    peer.published.clear()
    world.network.split({peer: 1})
    peer.start()
    world.run_for(9)
    assert peer.core.view().position and not peer.published
    world.run_for(4)
    assert peer.published


def test_an_outvoted_replica_rebuilds():
    world, _ = world_of(3, 30)
    peer = world.add(kind=Logged)
    world.run(lambda: world.round >= 13)
    peer.model.state = bytes(range(32))
    world.finish()

    assert peer.path("weights") == ["loaded", "doubted", "rebuilding", "loaded"]
    assert "The weights are rebuilt" in notices(peer)["repaired"]


def test_a_replica_that_stays_far_behind_skips_ahead():
    world, _ = world_of(2, 10**6, staleness=3, checkpoint_every=2)
    slow = world.add(Hardware(apply_seconds=3), kind=Logged)
    world.run(lambda: len(slow.path("weights")) >= 4, 120)
    assert slow.path("weights")[:4] == ["loaded", "behind", "missing", "loaded"]


def test_a_refused_chain_is_logged_with_its_reason():
    world, _ = world_of(0, 20, faults=1)
    world.add()
    peer = world.add(Hardware(batch_seconds=6), kind=Logged)
    world.add(Hardware(batch_seconds=6), kind=Censor)
    world.run(
        lambda: any(line.startswith("Refused a better chain") and "omits" in line for line in peer.lines), 60
    )


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_round_is_applied_beside_a_batch_only_if_the_config_allows(is_allowed):
    world, _ = world_of(2, 15)
    peer = world.add(kind=Logged, config=Config(True, applies_while_training=is_allowed))
    world.finish()
    assert ((jobs.Apply, True) in peer.jobs) == is_allowed


def test_rounds_that_are_replayed_after_a_pause_are_first_reported_as_undone(monkeypatch):
    world, (peer, _) = world_of(2, 30)
    world.run(lambda: peer.core.view().reported_round >= 15)
    last, core = peer.core.view().reported_round, machine.Core
    peer.crash()
    peer.reports.clear()
    monkeypatch.setattr(machine, "Core", lambda *arguments: core(*arguments, reported_round=last))
    peer.start()
    world.run(lambda: said(peer, reports.RoundDone))

    first, second, *_ = said(peer, reports.Reorg | reports.RoundDone)
    assert first == reports.Reorg(10) and second.round == 11
