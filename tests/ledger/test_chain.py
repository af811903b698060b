import pytest
from msgspec.structs import replace

from distro_swarm.ledger.chain import Obstacle, block_at, check_checkpoint, check_update, genesis, obstacle
from distro_swarm.ledger.standing import FINDING_ROUNDS
from distro_swarm.ledger.trust import Comparison, is_witnessed, trusted_checkpoints
from distro_swarm.protocol.admission import Token
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.standing import Finding, Order, Standing
from tests.ledger.builders import A, B, C, Run


def test_what_keeps_an_update_out():
    run = Run(staleness=5)
    chain = run.grow(run.genesis, 6, A)
    [other_fifth] = run.grow(chain[3], 1, B)

    def verdict(update):
        return obstacle(update, chain[5], run.rules)

    assert verdict(run.update(B, chain[5])) is None
    assert verdict(run.update(B, chain[4], ahead=2)) is None
    assert verdict(run.update(B, chain[1])) is None, "its base is the last of five ancestors"
    assert verdict(run.update(B, chain[0])) is Obstacle.STALE
    assert verdict(run.update(B, chain[5], ahead=2)) is Obstacle.EARLY
    assert verdict(run.update(B, chain[3], ahead=0)) is Obstacle.MISPLACED
    assert verdict(run.update(A, chain[4], payload=b"again")) is Obstacle.REPEAT
    assert verdict(run.update(C, other_fifth)) is Obstacle.ORPHANED


def test_an_anchored_update_survives_a_shallow_reorganisation_only():
    run = Run(staleness=8)
    chain = run.grow(run.genesis, 6, A)
    update = B.sign(replace(run.update(B, chain[5]), anchor=chain[5].anchor_for(7)))

    verdicts = [obstacle(update, run.grow(chain[5 - depth], depth, C)[-1], run.rules) for depth in (1, 3, 4)]

    assert verdicts == [None, None, Obstacle.ORPHANED]


def test_invalid_seals_are_refused():
    run = Run(rounds=2, overlap=False)
    first, last = run.grow(run.genesis, 2, A)
    for parent, updates in [
        (first, [run.update(B, first), run.update(B, first, payload=b"twin")]),
        (first, [run.update(B, run.genesis, ahead=2)]),
        (first, list(first.updates)),
        (last, [run.update(B, last)]),
    ]:
        with pytest.raises(FormatError):
            run.block(parent, *updates)


def test_authors_beyond_f_decide_and_tokens_never_do():
    run = Run(faults=1)
    solo = run.grow(run.genesis, 9, A, tokens=10**9)[-1]
    pair = run.grow(run.genesis, 1, B, C, tokens=1)[-1]

    assert pair.rank > solo.rank
    assert (pair.is_full(run.rules), solo.is_full(run.rules)) == (True, False)
    assert solo.totals.tokens == 9 * run.rules.token_cap


def test_a_checkpoint_judges_updates_as_its_chain_does():
    run = Run()
    chain = run.grow(run.genesis, 8, A)
    checkpoint = chain[-1].checkpoint(run.manifest.id, run.rules, bytes(32))
    check_checkpoint(checkpoint, run.manifest)
    updates = [run.update(author, base, ahead) for author in (A, B) for base in chain for ahead in (1, 2)]

    verdicts = [
        [obstacle(update, tip, run.rules) for update in updates] for tip in (chain[-1], block_at(checkpoint))
    ]

    assert verdicts[0] == verdicts[1] and len(set(verdicts[0])) == 4
    for forged in (
        replace(checkpoint, recent=checkpoint.recent[1:]),
        replace(genesis(run.manifest), weights=bytes(32)),
    ):
        with pytest.raises(FormatError):
            check_checkpoint(forged, run.manifest)


def test_forged_foreign_and_oversized_updates_are_refused():
    run = Run()
    update = run.update(A, run.genesis)
    check_update(update, run.manifest)
    for bad in (
        replace(update, tokens=11),
        replace(update, author=B.key),
        A.sign(replace(update, run=bytes(32))),
        run.update(A, run.genesis, payload=bytes(200_001)),
    ):
        with pytest.raises(FormatError):
            check_update(bad, run.manifest)


def test_a_checkpoint_needs_more_than_f_witnesses_and_the_majority():
    run = Run(faults=1)
    good, bad = genesis(run.manifest), bytes(32)
    witnesses = [run.update(author, run.genesis, checkpoint=good.id) for author in (A, B)]
    block = run.block(run.genesis, *witnesses, run.update(C, run.genesis, checkpoint=bad))

    assert [named.id for named in trusted_checkpoints([block], run.rules)] == [good.id]
    assert is_witnessed(good, witnesses, run.rules, Standing())
    assert not is_witnessed(good, witnesses[:1] * 2, run.rules, Standing())
    assert not is_witnessed(good, witnesses, replace(run.rules, invite_only=True), Standing()), (
        "they show no pass"
    )


@pytest.mark.parametrize(
    ("others", "mine", "confirmed"),
    [("x", "", ""), ("x", "m", ""), ("mxx", "m", ""), ("m", "m", "m"), ("xx", "m", "x"), ("mx", "m", "m")],
)
def test_a_replica_in_doubt_takes_no_checkpoint_on_one_replicas_word(others, mine, confirmed):
    run = Run()
    updates = [
        run.update(one, run.genesis, checkpoint=name.encode() * 32)
        for one, name in zip((A, B, C), others, strict=False)
    ]
    own = {0: mine.encode() * 32} if mine else {100: bytes(32)}

    trusted = trusted_checkpoints([run.block(run.genesis, *updates)], run.rules, b"me", own)

    assert "".join(chr(named.id[0]) for named in trusted) == confirmed


@pytest.mark.parametrize(("states", "outvoted"), [("mm", False), ("mx", False), ("xx", True), ("x", True)])
def test_a_replica_doubts_itself_unless_most_agree(states, outvoted):
    run = Run()
    comparison = Comparison(run.rules, A.key)
    comparison.record(run.genesis, b"m" * 32)
    updates = [
        run.update(one, run.genesis, state=state.encode() * 32)
        for one, state in zip((B, C), states, strict=False)
    ]

    comparison.record(run.block(run.genesis, *updates), bytes(32))

    assert comparison.is_outvoted == outvoted


def test_only_the_runs_key_gives_orders_and_invitations():
    run = Run(invite_only=True)
    update, order = run.update(B, run.genesis), Order(run.manifest.id, 1, "end")
    good, forged = (Token.issue(run.manifest, key, "b", bytes(range(32))) for key in (A, C))
    check_update(
        B.sign(replace(update, admission=good.pass_for(B.key), orders=(A.sign(order),))), run.manifest
    )

    assert obstacle(update, run.genesis, run.rules) is Obstacle.UNWELCOME
    for fields in (
        {"orders": (B.sign(order),)},
        {"orders": (A.sign(replace(order, run=bytes(32))),)},
        {"admission": forged.pass_for(B.key)},
        {"admission": good.pass_for(C.key)},
    ):
        with pytest.raises(FormatError):
            check_update(B.sign(replace(update, **fields)), run.manifest)


def test_a_finding_counts_once_and_lapses():
    run = Run(rounds=300, faults=1, audits=True)

    def accuse(parent, author):
        return run.block(
            parent, author.sign(replace(run.update(author, parent), findings=(Finding(C.key, "useless"),)))
        )

    twice = accuse(accuse(run.genesis, A), A)

    assert not twice.standing.bars and C.key in accuse(twice, B).standing.bar_on
    assert not accuse(run.grow(twice, FINDING_ROUNDS, A)[-1], B).standing.bars


def test_a_pasted_token_reads_back():
    token = Token.issue(Run().manifest, A, "b", bytes(range(32)))
    assert Token.from_text(f' "{token.to_text()[:70]}\r\n{token.to_text()[70:]}"\n') == token
