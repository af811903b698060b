"""What the observer concludes from a chain and from statuses."""

import msgspec
import pytest

from distro_swarm.dashboard.observer import peers as observer_roster
from distro_swarm.protocol.address import Address, Endpoint
from distro_swarm.protocol.changes import Evaluation, Settings
from distro_swarm.protocol.identity import peer_id
from distro_swarm.protocol.messages import Contact, Head
from distro_swarm.train.spec import EvaluationSpec
from tests.dashboard.scene import OWN_HOST, Scene, keys
from tests.ledger.builders import B, C

ANN, BOB, CAT = keys(3)


def credit(stats):
    return {peer.id: (peer.credit.tokens, peer.credit.updates) for peer in stats.peers if peer.credit}


def story(stats, key=None):
    return [event.kind for event in reversed(stats.events) if event.peer == (key and peer_id(key))]


def test_progress_pace_and_time_left(scene):
    assert scene.stats().progress.phase == "waiting"
    scene.grow(10, [ANN, BOB], tokens=30, loss=3.0)
    progress = scene.stats().progress
    assert (progress.phase, progress.round, progress.tokens, progress.loss) == ("training", 10, 600, 3.0)
    assert (progress.round_seconds, progress.tokens_per_second, progress.seconds_left) == (2, 30, 1980)

    stalled = scene.stats(after=3600).progress
    assert (stalled.phase, stalled.seconds_left, stalled.tokens_per_second) == ("stalled", None, None)
    scene.grow(2, [ANN, BOB], tokens=30)
    stats = scene.stats()
    assert stats.progress.round_seconds == 2, "an outage does not count towards the time left"
    assert stats.recent.round_seconds[-2:] == [None, None]


@pytest.mark.parametrize("held_back", [1, 3, 12])
def test_rounds_that_arrive_together_share_their_time(scene, held_back):
    scene.grow(8, [ANN])
    scene.grow(1, [ANN], seconds=2 * (held_back + 1))
    scene.poll()
    scene.grow(held_back, [ANN], seconds=1e-5)
    scene.grow(2, [ANN])
    assert set(scene.stats().recent.tokens_per_second[2:]) == {5}


@pytest.mark.parametrize("absence", ["restart", "freeze", "new links"])
@pytest.mark.parametrize("seconds_to_fetch", [0.001, 7])
@pytest.mark.parametrize("missed", [2, 3, 10])
def test_an_absence_leaves_the_pace_true(tmp_path, absence, seconds_to_fetch, missed):
    scene = Scene(tmp_path, round_seconds=60, patience_seconds=600)
    scene.link(ANN)
    scene.grow(5, [ANN], seconds=60, tokens=60)
    scene.poll()
    scene.now += 60 * missed + 50
    if absence == "restart":
        scene.stop()
        scene.start()
    if absence == "freeze":
        scene.observer.was_frozen(scene.now)
    else:
        scene.link(ANN)
    scene.core._neighbours.by_key[ANN].head = Head(bytes(32), 5 + missed, 500, 500)
    scene.grow(missed, [ANN], seconds=seconds_to_fetch, tokens=60)
    scene.grow(1, [ANN], seconds=10, tokens=60)
    scene.grow(2, [ANN], seconds=60, tokens=60)
    stats = scene.stats()
    assert set(stats.history.tokens_per_second) == {None, 1} and stats.recent.round_seconds[-1] == 60
    assert stats.progress.seconds_left == pytest.approx(60 * (1000 - scene.head.round))


def test_the_pace_of_long_ago_is_not_today_s(scene):
    scene.grow(5, [ANN])
    scene.stop()
    scene.grow(200, [ANN], watched=False)
    scene.start()
    scene.grow(4, [ANN], seconds=10)
    assert scene.stats().progress.round_seconds == 10


def test_nobody_drops_out_because_this_node_was_frozen(scene):
    scene.link(ANN)
    scene.poll()
    scene.unlink(ANN)
    scene.now += 600
    scene.observer.was_frozen(scene.now)
    assert story(scene.stats(after=10), ANN) == ["joined"]
    assert story(scene.stats(after=60), ANN) == ["joined", "gone"]


def test_a_run_is_not_training_without_a_trainer_at_work(tmp_path):
    scene = Scene(tmp_path, round_seconds=60, patience_seconds=600)
    scene.grow(5, [ANN], seconds=60)
    scene.say(ANN, activity="left")
    progress = scene.stats(after=1).progress
    assert (progress.phase, progress.seconds_left, progress.tokens_per_second) == ("stalled", None, None)
    scene.say(BOB, activity="downloading")
    assert scene.stats().progress.phase == "waiting"


def test_a_run_that_tolerates_a_fault_stalls_with_one_trainer(tmp_path):
    scene = Scene(tmp_path, faults=1)
    scene.grow(5, [ANN, BOB])
    assert scene.stats().progress.phase == "training"
    scene.say(BOB, activity="left")
    stats = scene.stats()
    assert (stats.progress.phase, stats.progress.seconds_left) == ("stalled", None)
    assert (stats.swarm.trainers, stats.run.round_needs) == (1, 2)


def test_the_host_s_orders_are_told_once_each(scene):
    scene.grow(3, [ANN])
    scene.obey([ANN], "pause")
    scene.switch(scene.block(scene.head.parent, [ANN, BOB], orders=scene.core.view().orders))
    scene.obey([ANN], "resume")
    scene.obey([ANN], "extend", rounds=2000)
    scene.obey([ANN], "end")
    stats = scene.stats()
    assert story(stats) == ["started", "run_paused", "run_resumed", "run_extended", "run_ended"]
    assert (stats.run.rounds, stats.run.planned, stats.run.ended) == (7, 2000, True)


def test_an_end_beyond_the_first_plan_is_still_an_end(tmp_path):
    scene = Scene(tmp_path, rounds=2)
    scene.obey([ANN], "extend", rounds=50)
    scene.grow(3, [ANN])
    assert not scene.stats().run.ended
    scene.obey([ANN], "end")
    assert (scene.stats().run.ended, scene.stats().run.planned) == (True, 50)


def test_orders_that_took_effect_while_this_node_was_away_are_told(scene):
    paused = scene.block(scene.head, [ANN], orders=(scene.order("pause"),))
    scene.switch(scene.block(paused, [ANN], orders=(scene.order("resume"),)))
    assert story(scene.stats()) == ["started", "run_paused", "run_resumed"]


def test_a_finished_run_that_is_extended_waits_for_a_trainer(tmp_path):
    scene = Scene(tmp_path, rounds=3)
    scene.grow(3, [ANN])
    scene.poll()
    scene.say(ANN, activity="finished")
    assert (story(scene.stats()), story(scene.stats(), ANN)) == (["started", "finished"], ["joined", "done"])
    order = scene.order("extend", rounds=5)
    stats = scene.stats(after=60)
    assert (stats.progress.phase, stats.run.rounds, stats.run.pending) == ("stalled", 5, ["extend"])
    scene.say(ANN)
    assert scene.stats().progress.phase == "waiting"
    scene.grow(1, [ANN], orders=(order,))
    scene.grow(1, [ANN])
    stats = scene.stats()
    assert story(stats) == ["started", "finished", "run_extended", "finished"] and not stats.run.pending
    assert story(stats, ANN) == ["joined", "done", "returned"]


def test_a_revoked_peer_does_not_also_drop_out(scene):
    scene.grow(2, [ANN, BOB])
    scene.poll()
    order = scene.order("revoke", target=BOB)
    assert scene.peer(BOB, after=60).state == "revoked", "it is turned away before the order lands"
    scene.grow(1, [ANN], orders=(order,))
    scene.stop()
    scene.start()
    assert story(scene.stats(after=60), BOB) == ["joined", "excluded"]


def test_catching_up_is_not_timed_and_brings_nobody_online(scene):
    scene.link(CAT)
    scene.core._neighbours.by_key[CAT].head = Head(bytes(32), 500, 500, 500)
    scene.grow(20, [ANN], seconds=0.01)
    stats = scene.stats()
    assert stats.progress.phase == "syncing" and not any(stats.history.round_seconds)
    assert not scene.peer(ANN).online and scene.peer(ANN).credit.updates == 20


@pytest.mark.parametrize("depth", [2, 12])  # within the tallies kept for a cheap undo, and beyond
def test_a_reorganisation_replaces_rounds_and_credit(scene, depth):
    scene.grow(5, [ANN], tokens=500)  # over the cap of 100
    tip = scene.head
    scene.grow(depth, [ANN], loss=9.0)
    scene.say(ANN, held_out=(5, 1.0))
    scene.poll()
    for _ in range(depth - 1):
        tip = scene.block(tip, [BOB, CAT], loss=1.0)
    scene.switch(tip)

    stats = scene.stats()

    theirs = (10 * (depth - 1), depth - 1)
    assert credit(stats) == {peer_id(ANN): (500, 5), peer_id(BOB): theirs, peer_id(CAT): theirs}
    assert stats.history.loss == [2.0] * 5 + [1.0] * (depth - 1)
    assert stats.held_out.round == [5]
    [event] = [event for event in stats.events if event.kind == "reorg"]
    assert (event.round, event.undone, stats.progress.reorgs) == (5, depth, 1)
    assert scene.snapshot().detail(ANN).credit.value[-1] == 500


def test_a_round_that_only_gains_a_late_update_is_no_reorganisation(scene):
    scene.grow(3, [ANN])
    scene.poll()
    scene.switch(scene.block(scene.head.parent, [ANN, BOB]))
    stats = scene.stats()
    assert (stats.progress.reorgs, stats.history.trainers) == (0, [1, 1, 2])
    assert stats.history.round_seconds == [None, None, 2]


def test_a_node_that_starts_from_a_checkpoint_shows_the_same_credit(scene, tmp_path_factory):
    scene.grow(20, [ANN, BOB])
    scene.grow(3, [BOB, CAT])
    late = Scene(tmp_path_factory.mktemp("late"))
    late.jump(20, {ANN: 200, BOB: 200})
    late.grow(3, [BOB, CAT])

    assert [peer.credit for peer in late.stats().peers] == [peer.credit for peer in scene.stats().peers]
    assert late.stats().history.round == [21, 22, 23]
    assert story(late.stats()) == ["started", "jump"]


def test_a_restart_keeps_history_and_follows_what_changed_unwatched(scene):
    scene.grow(6, [ANN, BOB])
    scene.say(ANN, "ann")
    scene.say(BOB, "bob")
    scene.poll()
    scene.stop()
    scene.switch(scene.block(scene.head.parent.parent, [CAT], loss=7.0), watched=False)
    scene.grow(3, [CAT], loss=7.0, watched=False)
    scene.start()

    stats = scene.stats()
    assert stats.history.loss == [2.0] * 4 + [7.0] * 4
    assert stats.history.round_seconds == [None, None, 2, 2] + [None] * 4
    assert credit(stats) == dict.fromkeys(map(peer_id, (ANN, BOB, CAT)), (40, 4))
    assert (scene.peer(BOB).reported.name, scene.peer(BOB).state) == ("bob", "unknown")
    scene.say(ANN, "ann")
    assert scene.peer(ANN).state == "training"
    assert story(scene.stats(), ANN) == ["joined"], "it never left"
    assert story(scene.stats(after=60), BOB) == ["joined", "gone"]


def test_a_long_unwatched_stretch_is_sampled_but_credited_exactly(tmp_path):
    scene = Scene(tmp_path, rounds=1600)
    scene.stop()
    scene.grow(1600, [ANN], watched=False)
    scene.start()
    stats = scene.stats()
    assert credit(stats) == {peer_id(ANN): (16_000, 1600)} and stats.progress.phase == "finished"
    assert stats.history.round[0] < 10 and stats.recent.round == list(range(1473, 1601))


def test_comings_and_goings(scene):
    for key in (ANN, BOB):
        scene.link(key)
        scene.say(key)
    scene.say(CAT)  # heard of only through others
    assert scene.stats().swarm.trainers == 3

    scene.unlink(ANN)
    scene.say(BOB, activity="paused")
    scene.unlink(BOB)
    scene.grow(1, [BOB])  # an update that was already on its way
    assert [scene.peer(key).state for key in (ANN, BOB, CAT)] == ["training", "paused", "training"]
    assert [scene.peer(key, after=2).state for key in (CAT, BOB, ANN)] == ["training", "paused", "gone"]
    assert scene.peer(CAT, after=20).state == "gone"

    scene.say(BOB, activity="catching up")
    scene.grow(1, [CAT])
    stats = scene.stats()
    assert story(stats, ANN) == ["joined", "gone"]
    assert story(stats, BOB) == ["joined", "paused", "returned"]
    assert story(stats, CAT) == ["joined", "gone", "returned"]


def test_a_peer_that_only_loses_its_link_to_this_node_stays_online(scene):
    scene.link(ANN)
    scene.poll()
    scene.unlink(ANN)
    for _ in range(10):
        scene.grow(1, [ANN], seconds=4)
        scene.poll()
    assert story(scene.stats(after=10), ANN) == ["joined"]


def test_the_roster_is_bounded_and_forgets_the_longest_unseen(scene, monkeypatch):
    monkeypatch.setattr(observer_roster, "MAX_MEMBERS", 5)
    for key in keys(20):
        scene.grow(1, [key])
        scene.poll()
    assert {record.key for record in scene.history.peers()} == {
        *keys(20)[-4:],
        scene.core.view().contact.author,
    }
    assert len(credit(scene.stats())) == 20


def test_replicas_are_compared_with_the_majority(scene):
    scene.grow(2, [ANN])
    assert scene.peer(ANN).replica is None
    scene.grow(2, [ANN, BOB, CAT], states={CAT: bytes(32)})
    assert [scene.peer(key).replica for key in (ANN, BOB, CAT)] == ["agrees", "agrees", "differs"]
    scene.grow(1, [ANN, BOB, CAT])
    assert (scene.stats().swarm.agreeing, scene.stats().swarm.differing) == (3, 0)
    scene.say(ANN)
    scene.say(BOB, state=bytes(32))  # the final weights appear only in statuses; a tie blames both
    assert [scene.peer(key).replica for key in (ANN, BOB)] == ["differs", "differs"]


def test_held_out_loss_is_the_median_of_those_on_this_chain(scene):
    scene.grow(12, [ANN])
    for key, loss in zip(keys(3), (2.0, 2.1, 1e300), strict=True):
        scene.say(key, held_out=(10, loss))
    scene.say(keys(4)[3], held_out=(5, 0.1), seal=bytes(32))
    scene.say(keys(5)[4], held_out=(900, 0.1))
    scene.say(keys(6)[5], held_out=(7, 0.1))
    held_out = scene.stats().held_out
    assert (held_out.round, held_out.value) == ([10], [2.1])


def test_traffic_is_the_median_trainer_s_against_a_ring(scene):
    for step in range(4):
        scene.grow(2, keys(4))
        for key, rate in zip(keys(3), (500, 700, 10**9), strict=True):
            scene.say(key, sequence=(1, 100 + step), sent=10**6 + 2 * step * rate, received=2 * step * 900)
        scene.poll()
    traffic = scene.stats().traffic
    assert (traffic.sent, traffic.received, traffic.all_reduce) == (700, 900, 2 * 3 * 2_000_000 // 4)


def test_absurd_numbers_leave_the_charts_finite(scene):
    scene.grow(600, [ANN, BOB], loss=1.7e308)
    assert set(scene.stats().history.loss) == {1e9}


def test_a_trainer_offers_only_a_bootstrap_s_direct_address(tmp_path):
    volunteer = Address(Endpoint("198.51.100.9", 4001), B.key)
    direct = Address(Endpoint("hub.example", 31337), C.key)
    relayed = Address(volunteer.endpoint, C.key, relay=B.key)
    scene = Scene(tmp_path, trains=True, seeds=(volunteer,))

    def meet(identity, role, *addresses):
        contact = Contact(scene.manifest.id, 1, "", role, tuple(map(str, addresses)))
        scene.core._overlay.learn([identity.sign(contact)], scene.now)
        scene.link(identity.key)
        return scene.stats()

    assert meet(B, "trainer", volunteer).run.join is None
    stats = meet(C, "bootstrap", "; rm -rf ~", relayed, direct)
    assert stats.run.join == f"distro-peer join {direct}"
    assert all(host.encode() not in msgspec.json.encode(stats) for host in (OWN_HOST, "198.51.100.9"))


def test_anyone_may_claim_a_score_until_the_host_names_an_evaluator_whose_text_then_shows(tmp_path):
    scene, (ann, bob) = Scene(tmp_path, batch_tokens=10**6), keys(2)
    scene.observer.poll.plan = EvaluationSpec(("gpt4all",), prompts=("Once",))
    scene.grow(5, [ann])
    scene.say(bob, evaluation=Evaluation(5, (("piqa", 0.9), ("made-up", 1.0)), (b"spam",)))
    shown = scene.stats().evaluation
    assert ({task: curve.value for task, curve in shown.scores.items()}, shown.samples) == (
        {"piqa": [0.9]},
        [],
    )

    scene.obey([ann], "set", settings=Settings(evaluator=ann))
    scene.say(bob, evaluation=Evaluation(6, (("piqa", 0.1),), (b"spam",)))
    scene.say(ann, evaluation=Evaluation(6, (("piqa", 0.6),), (b" upon",)))
    shown = scene.stats().evaluation
    assert (shown.scores["piqa"].value, [one.text for one in shown.samples]) == ([0.9, 0.6], [" upon"])
