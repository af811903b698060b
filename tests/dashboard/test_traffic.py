"""The all-in figure: what it counts, and what must not swing it."""

import json
from dataclasses import dataclass

import pytest
from msgspec.json import encode

from distro_swarm.dashboard.metrics import render_metrics
from tests.dashboard.scene import EPOCH, Scene, keys

ANN, BOB, CAT = keys(3)
SENT, RECEIVED, WEIGHTS = 6_000, 10_000, 4_000_000
STEADY = 4_000_000 / (SENT + RECEIVED)  # a gradient is 2 MB


@dataclass
class Trainer:
    """One start of a node."""

    scene: Scene
    key: bytes
    sent: int = 0
    received: int = 0
    statuses: int = 0

    def say(self, activity="training", **fields):
        self.statuses += 1
        counters = {"sequence": (1, self.statuses), "sent": self.sent, "received": self.received}
        self.scene.say(self.key, activity=activity, **counters | fields)
        self.scene.poll()


def train(scene, trainers, rounds):
    for _ in range(rounds // 10):
        scene.grow(10, [one.key for one in trainers], seconds=0.1)
        for one in trainers:
            one.sent, one.received = one.sent + 10 * SENT, one.received + 10 * RECEIVED
            one.say()
    return scene.stats().traffic.all_in


@pytest.fixture
def pair(scene):
    trainers = [Trainer(scene, ANN), Trainer(scene, BOB)]
    for one in trainers:
        one.say("waiting")
    return trainers


def test_both_ratios_are_in_the_stats_and_the_metrics(scene, pair):
    assert scene.stats().traffic.all_in.ratio is None
    scene.say(CAT, activity="serving", role="bootstrap", sent=10**9)
    train(scene, pair, 20)
    traffic, lines = (stats := scene.stats()).traffic, render_metrics(stats).decode().splitlines()

    assert (traffic.sent, traffic.received, traffic.all_reduce) == (SENT, RECEIVED, 2_000_000)
    values = dict(line.split() for line in lines if line.startswith(("distro_all_in", "distro_update_ratio")))
    assert {name.removeprefix("distro_"): float(value) for name, value in values.items()} == {
        "update_ratio": 2_000_000 / 300,
        "all_in_ratio": STEADY,
        "all_in_sent_bytes": 40 * SENT,
        "all_in_received_bytes": 40 * RECEIVED,
        "all_in_dense_bytes": 40 * 4_000_000,
        "all_in_trainer_rounds": 40,
        "all_in_since_timestamp_seconds": EPOCH + 100,
    }


def test_a_join_counts_in_full_and_moves_a_long_run_s_figure_only_a_little(tmp_path):
    scene = Scene(tmp_path, rounds=5000)
    trainers = [Trainer(scene, ANN), Trainer(scene, BOB)]
    for one in trainers:
        one.say("waiting")
    before = train(scene, trainers, 3000)

    trainers[0].sent += WEIGHTS
    trainers.append(joiner := Trainer(scene, CAT, received=WEIGHTS // 2))
    joiner.say("downloading", round=0)
    joiner.received = WEIGHTS
    joiner.say("catching up", round=2900)
    joiner.say()
    after = train(scene, trainers, 10)

    assert before.ratio == STEADY and 0.9 * STEADY < after.ratio < STEADY
    assert after.trainer_rounds == before.trainer_rounds + 30
    assert after.sent - before.sent == WEIGHTS + 30 * SENT
    assert after.received - before.received == WEIGHTS + 30 * RECEIVED


@pytest.mark.parametrize("received_at_first", [0, WEIGHTS])
def test_a_trainer_s_restart_loses_nothing(scene, pair, received_at_first):
    train(scene, pair, 100)
    pair[1] = Trainer(scene, BOB, sent=received_at_first, received=received_at_first)
    pair[1].say("waiting")
    after = train(scene, pair, 10)
    assert (after.trainer_rounds, after.received) == (220, 220 * RECEIVED + received_at_first)


def test_this_node_s_restart_keeps_the_window_and_leaves_out_what_it_missed(scene, pair):
    before = train(scene, pair, 100)
    scene.stop()
    scene.start()
    assert scene.stats().traffic.all_in == before
    after = train(scene, pair, 20)
    assert (after.since, after.trainer_rounds, after.ratio) == (before.since, 220, STEADY)


def test_rounds_that_a_trainer_slept_through_do_not_flatter_the_figure(scene, pair):
    train(scene, pair, 10)
    scene.now += 3600
    train(scene, pair[:1], 100)
    assert train(scene, pair, 20).ratio == STEADY


def test_a_trainer_that_returns_with_old_weights_gains_no_rounds(scene, pair):
    """Until it has synced, it does not know that it is behind."""
    train(scene, pair, 10)
    before = train(scene, pair[:1], 100)
    pair[1] = Trainer(scene, BOB)
    pair[1].say("waiting", round=10)
    pair[1].say()
    assert scene.stats().traffic.all_in.trainer_rounds == before.trainer_rounds


def test_a_round_counts_once_and_only_if_the_chain_has_it(scene, pair):
    train(scene, pair, 10)
    for round_ in (7, 10, 900):
        pair[0].say(round=round_)
    assert scene.stats().traffic.all_in.trainer_rounds == 20


def test_a_jump_to_a_checkpoint_gains_no_rounds(scene, pair):
    train(scene, pair, 10)
    scene.grow(50, [BOB], seconds=0.01)
    pair[0].say("downloading")
    assert scene.stats().traffic.all_in.trainer_rounds == 20


def test_a_liar_s_numbers_can_be_stored_and_leave_with_it(scene, pair):
    train(scene, pair, 10)
    for sent in (2**62, 0) * 5:
        scene.say(CAT, sent=sent)
        scene.poll()
    scene.stop()
    scene.start()
    assert json.loads(encode(scene.stats()))["traffic"]["all_in"]["sent"] > 2**64
    scene.obey([ANN], "revoke", target=CAT)
    assert scene.stats().traffic.all_in.ratio == STEADY
