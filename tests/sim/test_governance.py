"""Faulty members, invitations, orders and findings, on the real core."""

from dataclasses import replace

import pytest

from distro_swarm.core.config import Config
from distro_swarm.protocol import reports
from distro_swarm.protocol.admission import Token
from distro_swarm.protocol.standing import Finding
from distro_swarm.sim.faulty import KINDS, Slanderer
from distro_swarm.sim.machine import Machine
from distro_swarm.sim.world import share_landed
from tests.sim.builders import notices, said, world_of

GUARDED = {"invite_only": True, "audits": True, "faults": 1}


def head(machine):
    return machine.log.recent_chain(machine.world.manifest.rules)[-1]


@pytest.mark.parametrize("faults", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_f_faulty_members_cost_the_honest_almost_nothing(kind, faults):
    world, honest = world_of(2 + faults, 30, invite_only=True, faults=faults, audits=kind is Slanderer)
    for _ in range(faults):
        world.add(kind=kind)

    applied = world.finish()

    assert min(share_landed([peer], applied) for peer in honest) >= 0.95
    assert all(peer.has_finished for peer in honest)
    assert sum(len(peer.published) for peer in honest) >= 0.9 * 30 * len(honest), "the rounds were theirs"


class Accuser(Machine):
    def compute(self, job, tokens):
        culprit = list(self.world.machines)[1]
        return replace(super().compute(job, tokens), findings=(Finding(culprit, "copied"),))


def test_more_than_f_findings_exclude_everywhere_at_one_round_and_void_the_credit():
    world, (culprit, bystander) = world_of(2, 40, **GUARDED)
    accusers = [world.add(kind=Accuser)]
    world.run(lambda: world.round >= 10)
    assert not head(bystander).standing.bars
    accusers.append(world.add(kind=Accuser))

    world.finish()

    [exclusion] = {
        event for peer in (culprit, bystander, *accusers) for event in said(peer, reports.Excluded)
    }
    assert "copies of another" in culprit.left_because and f"round {exclusion.round}" in culprit.left_because
    credit = {one.author: one for one in bystander.log.checkpoints()[-1].checkpoint.credits}[
        culprit.identity.key
    ]
    assert (credit.tokens, credit.forfeited > 0, credit.last_round <= exclusion.round) == (0, True, True)


def test_one_invitation_admits_one_identity():
    world, peers = world_of(2, 20, **GUARDED)
    token = Token.issue(world.manifest, world.founder, "shared", bytes(range(32)))
    twins = []
    for via in peers:  # through different nodes, so that neither is stopped at the door
        twins.append(twin := world.add(via=[via], config=Config(True, admission=token.pass_for(bytes(32)))))
        twin.crash()
        twin.config = replace(twin.config, admission=token.pass_for(twin.identity.key))
        twin.start()

    world.run(lambda: peers[0].has_finished)

    assert sum(twin.identity.key in head(peers[0]).standing.holders for twin in twins) == 1
    assert sum("already used" in (twin.left_because or "") for twin in twins) == 1


def test_orders_take_effect_at_one_round_without_their_host():
    world, peers = world_of(3, 20, **GUARDED)
    host = world.running[0]
    world.run(lambda: world.round >= 5)
    world.order("pause")
    world.run_for(0.5)
    host.crash()
    world.run_for(40)
    paused_at = world.round
    assert paused_at < 10 and {(head(peer).round, head(peer).standing.paused) for peer in peers} == {
        (paused_at, True)
    }

    peers[0].crash()
    peers[0].start()
    world.run_for(1)
    for order in [("revoke", 0, peers[2].config.admission.author), ("extend", 45), ("resume",)]:
        world.order(*order)
    world.run(lambda: world.round >= 30)
    late = world.add(via=peers[:1])
    world.run(lambda: world.round >= 36)
    world.order("end")
    world.finish()

    assert "revoked" in peers[2].left_because
    assert 36 < head(late).round < 42 and late.log.root.round > 0, "the checkpoint carried the standing"
    assert {"run_paused", "run_extended", "run_resumed", "run_ended"} <= notices(peers[1]).keys()


def test_a_finished_run_reopens_only_for_an_extension():
    world, (peer,) = world_of(1, 5)
    world.finish()

    for order, last in [(("revoke", 0, bytes(32)), 5), (("extend", 9), 9)]:
        world.order(*order)
        peer.has_finished = False
        peer.start()
        world.finish()
        assert head(peer).round == last
