from collections import Counter

import pytest
from msgspec.structs import replace

from distro_swarm.ledger.deal import BATCHES_AHEAD, Dealer
from distro_swarm.protocol.codec import digest
from distro_swarm.protocol.data import DataSource, Deal, Part, Span
from distro_swarm.train.data.dealt import sample_at
from tests.ledger.builders import A, B, Run

RUN = Run()


def source(*sizes, pack=1):
    parts = tuple(Part(at, digest(bytes([at])), size, 10 * size, size, pack) for at, size in enumerate(sizes))
    return DataSource("data", 1.0, None, parts, sum(sizes))


def update(author, samples, spans=(), tokens=100):
    return replace(RUN.update(author, RUN.genesis, tokens=tokens), samples=samples, spans=spans)


def train(dealer, author, rounds, samples=10):
    """The parts and positions that it used."""
    used = []
    for round_ in range(rounds):
        hand = dealer.hand_for(author.key, round_, ())
        dealer.take(update(author, samples, spans := hand.used(samples)), round_, 100)
        used += [(span.part, position) for span in spans for position in range(span.start, span.end)]
    return used


@pytest.mark.parametrize(("samples", "pack"), [(1, 1), (97, 1), (1_000, 7), (1_024, 16), (30, 40)])
def test_an_epoch_is_an_order_of_all_the_samples(samples, pack):
    part = source(samples, pack=pack).parts[0]
    one, other = ([sample_at(at, part, key) for at in range(samples)] for key in (b"one", b"other"))
    assert sorted(one) == sorted(other) == list(range(samples))
    assert one != other or samples == 1


def test_a_peer_is_dealt_whole_packs():
    dealer, part = Dealer(Deal(), [data := source(10**6, pack=50)]), data.parts[0]
    dealer.take(update(B, 10), 0, 100)
    packs = Counter(sample_at(position, part, b"key") // 50 for _, position in train(dealer, A, 41))
    assert list(packs.values()) == [50] * 8


def test_a_new_part_comes_before_a_second_epoch():
    dealer = Dealer(Deal(), [source(100)])
    assert len(set(train(dealer, A, 13))) == 120
    dealer = Dealer(dealer.close(0), [source(100, 100)])
    assert {part for part, _ in train(dealer, A, 12)[10 * BATCHES_AHEAD :]} == {1}


def test_the_lease_of_an_author_that_left_is_dealt_again():
    dealer = Dealer(Deal(), [source(1_000)])
    train(dealer, A, 1)
    assert train(Dealer(dealer.close(absent_since=5), [source(1_000)]), B, 2)[0] == (0, 0)


def test_a_claim_neither_skips_the_data_nor_takes_anothers_samples():
    dealer = Dealer(Deal(), [source(10**6)])
    dealer.take(update(B, 10), 0, 100)
    dealer.take(greedy := update(A, 10**9, (Span(0, 0, 0, 10),), tokens=10**9), 0, 100)

    assert dealer.undealt(0) > 10**6 - 200
    assert dealer.hand_of(greedy).spans == () and dealer.close(0).trained == (0,)
