"""What a trainer says about itself."""

from types import SimpleNamespace

import pytest

from distro_swarm.core import jobs
from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.node import status as selfreport
from distro_swarm.protocol.data import Deal
from distro_swarm.protocol.reports import Published
from tests.dashboard.scene import Scene, keys
from tests.ledger.builders import A


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    scene = Scene(tmp_path, trains=True)
    monkeypatch.setattr(selfreport, "time", SimpleNamespace(monotonic=lambda: scene.now))
    scene.core._scheduler.at = SimpleNamespace(block=scene.head, state=None, deal=Deal())
    return scene, selfreport.SelfReport(scene.rules, A, LinkScheduler(), selfreport.Hardware())


def test_it_is_training_during_its_first_batch(trainer):
    scene, report = trainer
    assert report.status(scene.core.view()).activity == "waiting"
    scene.core._scheduler._start(jobs.Train(b"", 1, ()), None)
    assert report.status(scene.core.view()).activity == "training"


def test_a_pause_stops_its_speed_and_does_not_lower_it_afterwards(trainer):
    scene, report = trainer

    def speed_after_three_updates():
        for _ in range(3):
            scene.now += 2
            report.note(Published("", 1, 10, 1))
        return report.status(scene.core.view()).tokens_per_second

    assert speed_after_three_updates() == 5
    scene.obey(keys(1), "pause")
    assert (
        report.status(scene.core.view()).activity,
        report.status(scene.core.view()).tokens_per_second,
    ) == ("waiting", 0)
    scene.obey(keys(1), "resume")
    scene.now += 3600
    assert speed_after_three_updates() == 5
