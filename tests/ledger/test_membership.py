"""In a run that admits by work, influence follows the work and not the number of identities."""

import math

import pytest
from msgspec.structs import replace

from distro_swarm.ledger.credit import credited
from distro_swarm.ledger.membership import FADING_ROUNDS, LAPSE_ROUNDS
from distro_swarm.ledger.trust import is_witnessed
from distro_swarm.ledger.votes import Votes
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.standing import Finding, Standing
from distro_swarm.protocol.work import SAMPLE_BYTES, Member, Vouch
from tests.ledger.builders import A, B, C, D, Run

SPLIT = [Identity(bytes([number]) * 32) for number in range(100, 164)]
RATE = 6_400


class Swarm(Run):
    """Three honest members, and a quarter of the work under so many identities."""

    def __init__(self, identities=1):
        super().__init__(by_work=True, audits=True, receipt_tokens=100, token_cap=RATE, rounds=999)
        self.faulty = SPLIT[:identities]
        self.rates = dict.fromkeys([A, B, C], RATE) | dict.fromkeys(self.faulty, RATE // identities)
        workers = tuple(Member(one.key, FADING_ROUNDS * rate, 0, 0) for one, rate in self.rates.items())
        self.head, self.genesis.standing = self.genesis, Standing(workers=workers)

    def round(self, authors=None, said=None, tokens=None):
        updates = []
        for one in authors or self.rates:
            count = (tokens or {}).get(one, self.rates.get(one, RATE))
            fields = {"receipt": b"\1" * SAMPLE_BYTES * (count // 100)} | (said or {}).get(one, {})
            updates.append(one.sign(replace(self.update(one, self.head, tokens=count), **fields)))
        self.head = self.block(self.head, *updates)
        return self.head


@pytest.mark.parametrize("identities", [1, 4, 64])
def test_splitting_gains_nothing_in_the_step_the_votes_or_the_credit(identities):
    swarm = Swarm(identities)
    keys, blocks = {one.key for one in swarm.faulty}, [swarm.round() for _ in range(3)]
    head, votes = swarm.head, Votes(swarm.head.standing, swarm.rules)

    steps = {one.author: math.sqrt(head.step_tokens(one, swarm.rules)) for one in head.updates}
    credits = {key: one.tokens for key, one in credited({}, blocks, swarm.rules).items()}
    for shares in (steps, credits, {key: votes.of([key]) for key in steps}):
        assert sum(shares[key] for key in keys) / sum(shares.values()) == pytest.approx(0.25, abs=0.001)
    alone = swarm.round(
        swarm.faulty, {one: {"findings": (Finding(A.key, "useless"),)} for one in swarm.faulty}
    )
    assert (
        not (alone.is_full(swarm.rules) or alone.standing.bars) and alone.totals.weight == head.totals.weight
    )


def test_a_sudden_claim_counts_for_twice_the_usual_work_at_most():
    swarm = Swarm(64)

    head = swarm.round(tokens=dict.fromkeys(swarm.faulty, RATE))

    assert head.totals.tokens == 3 * RATE + 2 * RATE


def test_an_update_counts_only_for_what_its_receipt_covers():
    head = Swarm().round([A, B], {B: {"receipt": bytes(SAMPLE_BYTES) + b"\1" * SAMPLE_BYTES}})

    assert head.totals.tokens == RATE + 100


@pytest.mark.parametrize("lie", [1, 2**40])
def test_it_takes_half_of_the_work_to_admit_and_the_faulty_cannot_set_the_weight(lie):
    swarm = Swarm(16)

    def vouching(tokens, *members):
        return {one: {"vouches": (Vouch(D.key, tokens),)} for one in members}

    assert D.key not in swarm.round(said=vouching(lie, *swarm.faulty)).standing.worker_by_key
    with pytest.raises(FormatError, match="not invited"):
        swarm.round([A, D])

    assert swarm.round(said=vouching(5_000, A, B)).standing.worker_by_key[D.key].weight == 5_000


def test_recent_arrivals_together_get_a_quarter_at_most():
    swarm = Swarm()
    vouches = tuple(Vouch(one.key, FADING_ROUNDS * RATE // 3) for one in SPLIT[1:9])

    standing = swarm.round(said={one: {"vouches": vouches} for one in (A, B, C)}).standing

    assert len(standing.workers) == 4 + 3 and len(standing.approvals) == 5 * 3


def test_a_member_that_stays_away_must_apply_again():
    swarm = Swarm()
    for _ in range(LAPSE_ROUNDS + 1):
        assert C.key in swarm.head.standing.worker_by_key
        swarm.round([A, B])

    assert swarm.head.standing.worker_by_key.keys() == {A.key, B.key}


def test_a_crowd_cannot_witness_a_checkpoint():
    swarm = Swarm(16)
    checkpoint = swarm.round().checkpoint(swarm.manifest.id, swarm.rules, bytes(32))

    def is_believed(authors, standing):
        witnesses = [swarm.update(one, swarm.head, checkpoint=checkpoint.id) for one in authors]
        return is_witnessed(checkpoint, witnesses, swarm.rules, standing)

    assert not is_believed(SPLIT, swarm.head.standing) and not is_believed(SPLIT, Standing())
    assert is_believed([A, B], swarm.head.standing)
