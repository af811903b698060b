from random import Random

import pytest

from distro_swarm.core.alerts import LossWatch
from distro_swarm.protocol.changes import Rollback
from tests.dashboard.scene import Scene, keys


def watched(scene, losses):
    watch, found = LossWatch(()), []
    for loss in losses:
        scene.grow(1, keys(1), loss=loss, watched=False)
        watch.note(scene.head)
        found.append(watch.alerts(scene.head.round, 5_000, [0, 20, 40, 60], can_change=True))
    return watch, found


@pytest.mark.parametrize("noise", [0.01, 0.3])
def test_a_falling_loss_raises_no_alert_however_noisy(tmp_path, noise):
    random = Random(0)
    _, found = watched(
        Scene(tmp_path, batch_tokens=10**6), (1 + 20 / (at + 4) + random.gauss(0, noise) for at in range(600))
    )
    assert not any(found)


def test_a_spike_names_the_last_good_checkpoint_and_ends_with_a_recovery_or_a_rollback(tmp_path):
    watch, found = watched(
        scene := Scene(tmp_path, batch_tokens=10**6), [3.0] * 50 + [6.0] * 15 + [3.0] * 3 + [9.0] * 3
    )

    assert [bool(alerts) for alerts in found] == [False] * 51 + [True] * 15 + [False] * 3 + [True] * 2
    assert (
        "since round 51" in found[64][0].message and "`distro-bootstrap rollback 40`" in found[64][0].message
    )
    scene.obey(keys(1), "rollback", rollback=Rollback(40, bytes(32), bytes(32)))
    watch.note(scene.head)
    assert not watch.alerts(72, 5_000, [], can_change=True)


def test_a_loss_that_has_long_stopped_falling_is_named(tmp_path):
    watch, _ = watched(Scene(tmp_path, batch_tokens=10**6), [3.0] * 20)
    assert [[one.kind for one in watch.alerts(at, 5_000, [], can_change=True)] for at in (900, 1_100)] == [
        [],
        ["plateau"],
    ]
