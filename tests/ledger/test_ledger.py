import math

from hypothesis import given, settings
from hypothesis import strategies as st

from distro_swarm.ledger.ledger import Ledger, Refusal
from tests.ledger.builders import PEERS, A, B, C, D, F, Run


def ledger_of(run, me=F, chain=()):
    return Ledger(run.manifest, me, [run.genesis, *chain], now=0.0)


def show(ledger, blocks, now):
    for block in blocks:
        for update in block.updates:
            ledger.hold(update, now)
        ledger.add_seal(block.seal, now, now)


def authors(block):
    return {update.author for update in block.updates}


def test_a_round_waits_the_grace_time_and_then_its_turn():
    run = Run()
    ledger = ledger_of(run)
    ledger.hold(run.update(A, run.genesis), 5.0)

    assert ledger.decide(6.2, may_seal=True) == []
    assert ledger.decide(6.3, may_seal=False) == []
    assert [switch.reason for switch in ledger.decide(6.3, may_seal=True)] == ["sealed here"]


def test_a_round_does_not_wait_once_its_regulars_are_in():
    run = Run()
    [head] = run.grow(run.genesis, 1, A, B)
    ledger = ledger_of(run, chain=[head])
    ledger.hold(run.update(A, head), 5.0)
    assert ledger.seal_time(5.0) == 6.0
    ledger.hold(run.update(B, head), 5.1)
    assert ledger.seal_time(5.0) == 5.1


def test_each_round_is_timed_by_its_own_arrivals():
    run = Run()
    ledger = ledger_of(run, chain=run.grow(run.genesis, 1, A, B))
    for now in (5.0, 7.0):
        for author in (A, B):
            ledger.hold(run.update(author, ledger.head), now)
        assert ledger.seal_time(now - 0.1) == now
        assert ledger.decide(now + 0.9, may_seal=True)


def test_a_round_does_not_wait_once_most_regulars_are_idle():
    run = Run()
    [head] = run.grow(run.genesis, 1, A, B, C)
    ledger = ledger_of(run, chain=[head])
    for author in (A, B):
        ledger.hold(run.update(author, head), 5.0)
    ledger.hold(run.update(A, head, ahead=2), 5.1)
    assert ledger.seal_time(5.0) == 6.0, "one fast peer does not set the pace"
    ledger.hold(run.update(B, head, ahead=2), 5.2)
    assert ledger.seal_time(5.0) == 5.2


def test_a_late_update_rides_along_but_starts_no_round():
    run = Run()
    chain = run.grow(run.genesis, 3, A)
    ledger = ledger_of(run, chain=chain)
    ledger.hold(run.update(B, chain[0]), 1.0)
    assert ledger.seal_time(9.0) == math.inf

    ledger.hold(run.update(A, chain[-1]), 9.0)
    ledger.decide(11.0, may_seal=True)

    assert authors(ledger.head) == {A.key, B.key}


def test_the_first_round_waits_for_min_peers():
    run = Run(min_peers=2)
    ledger = ledger_of(run)
    ledger.hold(run.update(A, run.genesis), 0.0)
    assert ledger.decide(1e6, may_seal=True) == []
    ledger.hold(run.update(B, run.genesis), 1e6)
    assert ledger.decide(1e6 + 2, may_seal=True)


def test_a_seal_that_omits_a_long_held_update_is_refused():
    run = Run()
    ledger = ledger_of(run)
    ledger.hold(left_out := run.update(B, run.genesis), 0.0)
    show(ledger, run.grow(run.genesis, 1, A), 2.1)

    refusal, switch = ledger.decide(2.1, may_seal=True)

    assert isinstance(refusal, Refusal) and refusal.omitted == [left_out]
    assert authors(switch.added[0]) == {A.key, B.key}


def test_nobody_is_blamed_for_an_own_update_that_never_left():
    run = Run()
    ledger = ledger_of(run, me=B)
    ledger.hold(run.update(B, run.genesis), 0.0)
    show(ledger, [theirs := run.grow(run.genesis, 1, A)[0]], 9.0)

    ledger.decide(9.0, may_seal=False)

    assert ledger.head.id == theirs.id


def test_a_solo_chain_is_taken_only_when_stranded():
    run = Run(faults=1)
    ledger = ledger_of(run)
    show(ledger, run.grow(run.genesis, 3, A), 1.0)

    refusals = ledger.decide(19.0, may_seal=True)
    assert [(one.tip.round, one.omitted) for one in refusals] == [(3, []), (2, []), (1, [])]
    assert ledger.decide(19.5, may_seal=True) == []
    assert ledger.decide(20.0, may_seal=False)[0].reason == "stranded"
    assert ledger.head.round == 3


def test_undone_updates_go_into_the_next_seal():
    run = Run()
    ledger = ledger_of(run)
    show(ledger, run.grow(run.genesis, 1, D), 0.0)
    ledger.decide(0.0, may_seal=False)
    show(ledger, [better := run.grow(run.genesis, 1, A, B)[0]], 0.5)
    assert len(ledger.decide(0.5, may_seal=False)[0].undone) == 1

    ledger.hold(run.update(A, better), 1.0)
    ledger.decide(3.0, may_seal=True)

    assert authors(ledger.head) == {A.key, D.key}


def test_the_run_ends_after_a_quiet_spell_at_the_last_round():
    run = Run(rounds=2)
    ledger = ledger_of(run)
    show(ledger, run.grow(run.genesis, 2, A), 1.0)
    ledger.decide(1.0, may_seal=True)

    assert (ledger.is_finished(20.9), ledger.is_finished(21.0)) == (False, True)
    assert ledger.open_slot(2.0) is None


def test_memory_stays_bounded_over_many_rounds():
    run = Run(rounds=300)
    ledger = ledger_of(run)
    for now in range(300):
        [both] = run.grow(ledger.head, 1, A, B)
        show(ledger, [both, run.block(ledger.head, both.updates[0])], now)
        ledger.decide(now, may_seal=False)
        ledger.prune(now + 100, floor=0, last_slot=999, cursors=[], awaited=[])

    assert ledger.head.round == 300
    assert len(ledger.tree.blocks) <= 20 and len(ledger.pool.updates) <= 20
    assert len(list(ledger.head.ancestry(999))) <= 25


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.sets(st.integers(0, 4), min_size=1)), min_size=1, max_size=10),
    st.randoms(),
)
def test_the_head_does_not_depend_on_the_order_of_arrival(growth, random):
    run = Run()
    blocks = [run.genesis]
    for parent, who in growth:
        blocks += run.grow(blocks[parent % len(blocks)], 1, *(PEERS[index] for index in who))
    ledger, waiting = ledger_of(run), blocks[1:]
    while waiting:
        block = random.choice([one for one in waiting if one.seal.parent in ledger.tree.blocks])
        waiting.remove(block)
        show(ledger, [block], 0.0)
        ledger.decide(0.0, may_seal=False)

    assert ledger.head.rank == max(block.rank for block in blocks)
