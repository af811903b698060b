"""Routing micro-batches and choosing stages, with no model or sockets."""

from collections import Counter
from random import Random

import pytest

from distro_swarm.net.pipeline.balance import Holder, best_move, first_stage
from distro_swarm.net.pipeline.router import LEAST_WINDOW, MOST_FROM_ONE, Passed, Router
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.messages import Activations
from distro_swarm.sim.pipelines import Pipelines


class Middle:
    """The second of three stages."""

    def __init__(self, following):
        self.sent, self.work = [], []
        self.router = Router(2, 3, 10, Random(0), lambda *pair: self.sent.append(pair), self.work.append)
        self.router.follow(following, 0, 100, is_ready=True)

    def forward(self, id_, source=b"first"):
        self.router.receive(source, Activations(id_, "forward", 1, b"in", True), 0)
        if self.work and self.work.pop().id == id_:
            self.router.on_passed(Passed(id_, b"out"), 0)
            self.router.advance(0)
        return self.sent[-1]


def test_a_micro_batch_goes_to_another_peer_when_one_dies_and_its_gradient_comes_home():
    middle = Middle({b"a": 1.0, b"b": 1.0})
    dead, sent = middle.forward(b"1")

    middle.router.link_down(dead, 1)
    middle.router.advance(1)

    other, again = middle.sent[-1]
    assert other != dead and again == sent
    middle.router.receive(b"stranger", Activations(b"1", "backward", 1, b"forged", True), 2)
    middle.router.receive(other, Activations(b"1", "backward", 1, b"gradient", True), 2)
    [work] = middle.work
    assert (work.received, work.gradient) == (b"in", b"gradient")
    middle.router.on_passed(Passed(b"1", b"back", tokens=1), 3)
    assert middle.sent[-1] == (b"first", Activations(b"1", "backward", 1, b"back", True))


def test_a_micro_batch_that_no_one_answers_is_handed_back():
    middle = Middle({b"silent": 1.0})
    middle.forward(b"1")
    for now in range(0, 400, 5):
        middle.router.advance(now)

    assert [message.kind for _, message in middle.sent] == ["forward"] * 3 + ["declined"]


@pytest.mark.parametrize(("trip", "under_way"), [(1, 20), (50, LEAST_WINDOW)])
def test_the_first_stage_sends_no_more_than_comes_back_in_time(trip, under_way):
    work, sent = [], []
    router = Router(1, 2, 10, Random(0), lambda _, message: sent.append(message), work.append)
    router.follow({b"next": 1.0}, 20, 100, is_ready=True)
    for now in range(0, 8 * trip, trip):
        for message in [sent.pop() for _ in list(sent)]:
            router.receive(b"next", Activations(message.id, "backward", 1, b"gradient", True), now)
        for _ in range(3):
            while work:
                router.on_passed(Passed(work.pop().id, b"out", made=b"batch"), now)
            router.advance(now)

    assert len(sent) == under_way


def test_routes_follow_speed():
    middle = Middle({b"slow": 1.0, b"fast": 3.0})

    hops = Counter(middle.forward(bytes([number]))[0] for number in range(MOST_FROM_ONE))

    assert 2 < hops[b"fast"] / hops[b"slow"] < 5


def test_a_neighbour_cannot_fill_a_peers_memory():
    middle = Middle({})
    for number in range(MOST_FROM_ONE):
        middle.router.receive(b"first", Activations(bytes([number]), "forward", 1, b"in", True), 0)
    middle.work.clear()

    assert middle.forward(b"more")[1].kind == "declined"
    with pytest.raises(FormatError, match="more activations"):
        middle.router.receive(b"first", Activations(b"large", "forward", 1, bytes(11), False), 0)


def test_peers_go_to_the_slowest_or_an_empty_stage_and_leave_none_empty():
    holders = {b"a": Holder(1, 5), b"b": Holder(1, 4), b"c": Holder(2, 3)}

    assert first_stage(holders, 3, b"me") == 3 and best_move(holders, 3) in [(b"a", 3), (b"b", 3)]
    assert best_move(holders, 2) == (b"b", 2) and best_move(holders | {b"c": Holder(2, 6)}, 2) is None
    assert best_move(holders | {b"b": Holder(1, 4, may_move=False, is_ready=False)}, 3) is None


@pytest.mark.parametrize("seed", range(3))
def test_under_churn_the_peers_do_nearly_what_the_best_fixed_assignment_would(seed):
    assert Pipelines(seed).play() > 0.9 > Pipelines(seed, rebalances=False).play()
