"""What a dishonest member, or an order at the wrong time, must not be able to do."""

import pytest
from msgspec.structs import replace

from distro_swarm.ledger.chain import check_checkpoint
from distro_swarm.ledger.credit import credited
from distro_swarm.ledger.ledger import Ledger
from distro_swarm.ledger.pool import Pool
from distro_swarm.ledger.standing import last_round
from distro_swarm.ledger.trust import Comparison, is_witnessed, trusted_checkpoints
from distro_swarm.protocol.admission import Invitation, Token
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.standing import Bar, Finding, Order, Standing
from tests.ledger.builders import A, B, C, D, F, Run


def carrying(run, author, base, **fields):
    return author.sign(replace(run.update(author, base), **fields))


def order(run, kind, **fields):
    return A.sign(Order(run.manifest.id, 1, kind, **fields))


def test_a_seal_cannot_admit_two_identities_on_one_invitation():
    run = Run(invite_only=True)
    token = Token.issue(run.manifest, A, "shared", bytes(32))
    first, second = (carrying(run, one, run.genesis, admission=token.pass_for(one.key)) for one in (B, C))

    assert run.block(run.genesis, first).standing.holders == {B.key}
    with pytest.raises(FormatError, match="two identities"):
        run.block(run.genesis, first, second)


def test_a_pass_needs_both_of_its_signatures():
    manifest = Run(invite_only=True).manifest
    token = Token.issue(manifest, A, "b", bytes(32))
    good = token.pass_for(B.key)
    self_made = C.sign(Invitation(manifest.id, "c", token.invitation.key))
    in_the_hosts_name = replace(token, invitation=replace(self_made, author=A.key)).pass_for(C.key)

    assert good.is_for(B.key, manifest)
    assert not replace(good, holder=C.key).is_for(C.key, manifest)
    assert not in_the_hosts_name.is_for(C.key, manifest)


def test_a_checkpoint_of_another_run_is_refused():
    run = Run()
    block = run.grow(run.genesis, 5, A)[-1]

    check_checkpoint(block.checkpoint(run.manifest.id, run.rules, bytes(32)), run.manifest)
    with pytest.raises(FormatError, match="another run"):
        check_checkpoint(block.checkpoint(bytes(32), run.rules, bytes(32)), run.manifest)


def test_f_authors_can_neither_vouch_for_a_checkpoint_nor_outvote_a_replica():
    run = Run(faults=1)
    block = run.block(run.genesis, run.update(B, run.genesis, state=b"x" * 32))
    comparison = Comparison(run.rules, A.key)
    comparison.record(run.genesis, b"m" * 32)
    comparison.record(block, bytes(32))

    assert trusted_checkpoints([block], run.rules) == []
    assert not comparison.is_outvoted


def test_an_excluded_author_is_no_witness():
    run = Run(faults=1)
    checkpoint = run.genesis.origin
    witnesses = [run.update(author, run.genesis, checkpoint=checkpoint.id) for author in (B, C)]

    assert is_witnessed(checkpoint, witnesses, run.rules, Standing())
    assert not is_witnessed(checkpoint, witnesses, run.rules, Standing(bars=(Bar(C.key, "useless", 1),)))


@pytest.mark.parametrize("audits", [False, True])
def test_findings_exclude_only_in_a_run_with_audits(audits):
    run = Run(audits=audits)
    block = run.block(run.genesis, carrying(run, B, run.genesis, findings=(Finding(C.key, "useless"),)))

    assert (C.key in block.standing.bar_on) == audits


def test_a_cheat_loses_its_credit_and_a_revoked_peer_keeps_it():
    run = Run(audits=True)
    [first] = run.grow(run.genesis, 1, C, D)
    verdicts = {"findings": (Finding(C.key, "copied"),), "orders": (order(run, "revoke", target=D.key),)}
    second = run.block(first, carrying(run, B, first, **verdicts))

    credits = credited({}, [first, second], run.rules)

    assert second.standing.bar_on.keys() == {C.key, D.key}
    assert [(credits[one.key].tokens, credits[one.key].forfeited) for one in (C, D)] == [(0, 10), (10, 0)]


@pytest.mark.parametrize(("asked", "last"), [(20, 50), (80, 80)])
def test_an_extension_never_shortens_a_run(asked, last):
    run = Run(rounds=50)
    update = carrying(run, B, run.genesis, orders=(order(run, "extend", rounds=asked),))

    assert last_round(run.block(run.genesis, update).standing, run.rules) == last


def test_of_two_updates_for_one_slot_every_node_picks_the_same():
    run = Run()
    rivals = [run.update(B, run.genesis, payload=payload) for payload in (b"one", b"two")]
    pools = [Pool(run.rules, run.genesis) for _ in range(2)]
    for pool, arrivals in zip(pools, (rivals, rivals[::-1]), strict=True):
        for update in arrivals:
            pool.add(update, 0.0)

    assert len(pools[0].includable) == 1 and pools[0].includable == pools[1].includable


def test_a_run_is_not_finished_while_a_better_chain_awaits_a_decision():
    run = Run(rounds=1)
    ledger = Ledger(run.manifest, F, [run.genesis, *run.grow(run.genesis, 1, A)], now=0.0)
    assert ledger.is_finished(30.0)
    [better] = run.grow(run.genesis, 1, B, C)
    for update in better.updates:
        ledger.hold(update, 30.0)

    ledger.add_seal(better.seal, 30.0, 30.0)

    assert not ledger.is_finished(30.0)
