"""Power cuts, torn chunks and copied keys, on the real core; and whether its advice names the cause."""

import os
import sqlite3

import pytest

from distro_swarm.core import jobs
from distro_swarm.protocol import reports
from distro_swarm.protocol.limits import MIB
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.store.blobs import BlobStore
from distro_swarm.store.log import Log
from tests.sim.builders import notices, said, world_of


class VolatileLog(Log):
    """Loses, in a power cut, every change since it was last synced."""

    def __init__(self, original):
        super().__init__(":memory:")
        self._on_disk = sqlite3.connect(":memory:")
        original._db.backup(self._on_disk)
        self.cut_power()

    def sync(self):
        self._db.backup(self._on_disk)

    def cut_power(self):
        self._on_disk.backup(self._db)
        self.refresh()
        self.recover()


def test_a_power_cut_never_makes_a_node_sign_twice_for_one_round():
    world, (peer,) = world_of(1)
    peer.crash()
    peer.log = VolatileLog(peer.log)
    peer.start()
    for count in (3, 7, 12):
        world.run(lambda count=count: len(said(peer, reports.Published)) >= count)
        world.network.split({peer: 1})  # or a neighbour would hand its updates back
        peer.crash(silently=True)
        peer.log.cut_power()
        peer.start()
    world.run(lambda: len(said(peer, reports.Published)) >= 15)

    slots = [update.slot for update in said(peer, reports.Published)]
    assert len(slots) == len(set(slots))


class OnDisk(Machine):
    loads = 0

    def use_folder(self, folder):
        self.crash()
        self.blobs = self.model._blobs = BlobStore(folder)
        self.start()

    def tear(self, blob, count):
        for chunk in self.blobs.index(blob).chunks[:count]:
            os.truncate(self.blobs._path(chunk), 0)

    def perform(self, action):
        self.loads += isinstance(action, jobs.Load)
        super().perform(action)


def test_six_torn_chunks_heal_with_one_reload(tmp_path):
    world, _ = world_of(1, sizes={"weight_bytes": 2 * MIB}, checkpoint_every=100)
    (peer := world.add(kind=OnDisk)).use_folder(tmp_path)
    world.run(lambda: said(peer, reports.RoundDone))
    peer.crash()
    peer.tear(world.manifest.weights, 6)
    peer.loads = 0
    peer.start()
    world.run(lambda: peer.core.view().position)
    assert peer.loads == 2


def test_a_bootstrap_fetches_again_what_it_finds_torn_while_serving(tmp_path):
    world, _ = world_of(1, sizes={"weight_bytes": 2 * MIB}, checkpoint_every=100)
    (archive := world.add(trains=False, kind=OnDisk)).use_folder(tmp_path)
    world.run(lambda: archive.core.view().checkpoints)
    archive.tear(world.manifest.weights, 1)
    archive.blobs.chunk(archive.blobs.index(world.manifest.weights).chunks[0])  # as when a neighbour asks
    assert not archive.blobs.has(world.manifest.weights)

    world.run(lambda: archive.blobs.has(world.manifest.weights), 30)
    assert "damaged_chunks" in notices(archive)


def add_twin(world, original):
    twin = world.add(Hardware(is_behind_nat=True))
    twin.crash()
    twin.identity, original.hardware.is_behind_nat = original.identity, True
    twin.start()
    return twin


@pytest.mark.parametrize("others", [1, 3])
def test_two_homes_with_one_key_are_told_so(others):
    world, _ = world_of(others, 10**6, staleness=4)
    original = world.add(Hardware(is_behind_nat=True))
    twins = [original, add_twin(world, original)]

    world.run(lambda: any("shared_identity" in notices(twin) for twin in twins), 120)
    assert all("identity.key" in notices(twin).get("too_slow", "identity.key") for twin in twins)

    twins[1].crash()
    world.run_for(1)  # the others close their links to it, which they know by its old key
    twins[1].identity = type(original.identity)(next(iter(world.machines))[::-1])
    world.machines[twins[1].identity.key] = twins[1]
    twins[1].start()
    world.run_for(30)
    assert {twin.identity.peer_id for twin in twins} <= set(
        said(original, reports.RoundDone)[-3].contributors
    )


def test_a_node_that_meets_its_own_past_updates_suspects_no_twin():
    world, (_, _, peer) = world_of(3, 100)
    world.run(lambda: world.round >= 5)
    backup = sqlite3.connect(":memory:")
    peer.log._db.backup(backup)
    world.run(lambda: world.round >= 40)
    peer.crash()
    backup.backup(peer.log._db)
    peer.log.refresh()
    world.network.split({peer: 1})
    peer.start()
    world.run_for(20)
    world.network.split({})
    world.finish()
    assert not notices(peer).keys() & {"shared_identity", "too_slow"}


def test_links_that_keep_breaking_are_named_as_the_cause():
    world, (_, _, peer) = world_of(3, 10**6, staleness=4, sizes={"weight_bytes": MIB})
    world.run_for(5)
    for _ in range(4):
        world.network.split({peer: 1})
        world.network.cut_all(peer, silently=False)
        world.run_for(8)
        world.network.split({})
        world.run(lambda: peer.core.view().neighbours)
        world.run_for(1)
    assert "keeps losing all its links" in notices(peer)["too_slow"]


def test_a_long_split_is_not_blamed_on_the_machine():
    world, (_, _, peer) = world_of(3, 80, staleness=4)
    world.run(lambda: world.round >= 5)
    world.network.split({peer: 1})
    world.run_for(30)
    world.network.split({})
    world.finish()
    assert "too_slow" not in notices(peer)


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (Hardware(batch_seconds=80), "faster --device"),
        (Hardware(upload=2_500), "upload speed"),
        (Hardware(download=25_000), "download speed"),
        (Hardware(download=35_000), "download speed"),
    ],
)
def test_stale_updates_are_blamed_on_what_was_slow(hardware, expected):
    world, _ = world_of(2, 10**6, staleness=4, sizes={"payload_bytes": 20_000})
    slow = world.add(hardware)
    world.run(lambda: "too_slow" in notices(slow), 200)
    assert expected in notices(slow)["too_slow"]
