"""The routing policy alone: who is told what, and who is asked."""

from types import SimpleNamespace

import pytest

from distro_swarm.net.fetch.requests import Fetcher
from distro_swarm.net.gossip.incoming import Incoming
from distro_swarm.net.gossip.routing import Routing
from distro_swarm.net.neighbours import Neighbour, Neighbours
from distro_swarm.protocol.limits import MAX_PIECES, PIECE_BYTES
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.messages import Fresh, Have, Head, Hub

ME, HUB, A, B, ID = b"me", b"hub", b"a", b"b", b"id"
RULES = Rules(10, 30.0, 800, 6.0, 100.0)
FRESH, HAVE = Fresh(ID, 2), Have((ID,))


class Bench:
    def __init__(self, *, payload_bytes=2 * PIECE_BYTES, is_hub=False, has_hub=True):
        self.sent = []
        self.neighbours = Neighbours(self.sent.append)
        self.fetcher = fetcher = Fetcher(self.neighbours, stall_seconds=5.0)
        context = SimpleNamespace(
            manifest=SimpleNamespace(rules=RULES, payload_bytes=payload_bytes),
            identity=SimpleNamespace(key=ME),
            ledger=SimpleNamespace(
                pool=SimpleNamespace(pending={}), head=SimpleNamespace(round=0), current=RULES
            ),
            neighbours=self.neighbours,
        )
        self.routing = Routing(context, fetcher, None, offers_hub=is_hub)
        for peer in (HUB, A, B):
            self.neighbours.by_key[peer] = Neighbour(True, 0, 0)
            fetcher.link_up(peer)
            self.routing.link_up(peer)
        if has_hub:
            self.routing.on_hub(HUB)

    def told(self):
        told = {send.peer: send.item for send in self.sent}
        self.sent.clear()
        return told

    def hold(self, author, source=None, now=0.0):
        incoming = source and Incoming(source, now, now, {source: 2})
        self.routing.announce_whole(
            SimpleNamespace(id=ID, author=author, slot=1, pieces=(1, 2)), incoming, now
        )
        return self.told()


def test_an_own_update_goes_to_the_hub_and_the_others_hear_once_it_has_it():
    bench = Bench()

    assert bench.hold(ME) == {HUB: FRESH}
    bench.routing.note_spread(ID)
    assert bench.told() == dict.fromkeys((HUB, A, B), HAVE)


def test_without_a_hub_everyone_is_told_at_once():
    assert Bench(has_hub=False).hold(ME) == dict.fromkeys((HUB, A, B), FRESH)
    assert Bench(has_hub=False).hold(b"far", source=A) == {HUB: HAVE, B: HAVE}


def test_only_very_small_updates_use_no_hub():
    assert Bench(payload_bytes=8_000, is_hub=True).hold(ME) == dict.fromkeys((HUB, A, B), HAVE)
    assert Bench(payload_bytes=20_000).hold(ME) == {HUB: FRESH}


def test_a_hub_announces_an_arriving_update_in_growing_steps():
    bench, incoming, announced = Bench(is_hub=True), Incoming(A, 0.0, 0.0, {A: 43}), []
    incoming.update = SimpleNamespace(pieces=range(43))
    bench.told()
    for incoming.leading in range(1, 43):
        bench.routing.streams.announce_part(ID, b"piece", incoming)
        if told := bench.told():
            assert told.keys() == {HUB, B}
            announced.append(told[B].pieces)
    assert announced == [1, 2, 4, 8, 16, 24, 32, 40]


def test_what_a_neighbour_sent_goes_on_to_the_hub_and_its_author_learns_that_it_spread():
    assert Bench().hold(A, source=A) == {HUB: FRESH, A: HAVE, B: HAVE}


def test_what_a_hub_sent_is_announced_in_batches():
    bench = Bench()
    bench.hold(b"far", source=HUB)
    bench.routing.flush(0, 0.0)
    bench.told()

    assert bench.hold(b"far", source=HUB) == {}
    assert (bench.routing.flush(0, 0.5), bench.told()) == (1.0, {})
    bench.routing.flush(0, 1.0)
    assert bench.told() == {A: HAVE, B: HAVE}


@pytest.mark.parametrize("is_hub", [False, True])
def test_only_a_hub_says_so_and_announces_parts(is_hub):
    bench = Bench(is_hub=is_hub, has_hub=False)
    assert bench.told() == dict.fromkeys((HUB, A, B) * is_hub, Hub())

    bench.routing.streams.announce_part(
        ID, b"piece", Incoming(A, 0, 0, {A: 2}, update=SimpleNamespace(pieces=(1, 2)), leading=1)
    )
    assert bench.told() == dict.fromkeys((HUB, B) * is_hub, Fresh(ID, 1))


def test_an_upload_that_the_hub_does_not_take_is_offered_to_all():
    bench = Bench()
    bench.hold(ME)

    for now, told in ((49, {}), (51, dict.fromkeys((HUB, A, B), Fresh(ID, MAX_PIECES)))):
        bench.routing.tick({}, now)
        assert bench.told() == told


def test_a_neighbour_is_asked_only_once_the_hub_has_gone_quiet():
    routing, incoming = Bench().routing, Incoming(A, 0, 0, reserves={A: None})

    assert [routing.keeps_in_reserve(peer, incoming, 0) for peer in (HUB, A)] == [False, True]
    assert [routing.tick({ID: incoming}, now) for now in (4, 6)] == [[], [ID]]


@pytest.mark.parametrize(("ahead", "is_overdue"), [([A], True), ([HUB, A], False)])
def test_a_slow_hub_is_excused_only_while_most_neighbours_are_ahead(ahead, is_overdue):
    bench, incoming = Bench(), Incoming(A, 0, 39, reserves={A: None})
    for peer, neighbour in bench.neighbours.by_key.items():
        neighbour.head = Head(bytes(32), 9 * (peer in ahead), 0, 0)

    assert bench.routing.tick({ID: incoming}, 40) == [ID] * is_overdue


def test_a_hub_cannot_widen_its_window_by_offering_itself_again():
    bench = Bench()
    lane = bench.fetcher._urgent[HUB]
    lane.window = PIECE_BYTES

    bench.routing.on_hub(HUB)

    assert lane.window == PIECE_BYTES


def test_a_hub_that_misses_is_ignored_for_twice_as_long_each_time_even_if_it_links_again():
    bench, late = Bench(), Incoming(A, 0, 0, is_overdue=True)

    for now, seconds in ((0, 100), (100, 200), (300, 400)):
        for _ in range(2):
            assert bench.hold(ME, now=now) == {HUB: FRESH}
            bench.routing.note_arrival(late, now)
        bench.routing.link_down(HUB)
        bench.routing.on_hub(HUB)
        assert len(bench.hold(ME, now=now + seconds - 1)) == 3
