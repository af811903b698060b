"""A neighbour that passes on a forged contact or status is dropped, and stays out for a while."""

import pytest
from msgspec.structs import replace

from distro_swarm.core.events import Received
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.messages import Contact, Contacts, Statuses
from distro_swarm.protocol.reports import Linked
from distro_swarm.protocol.status import Status
from distro_swarm.sim.world import World

STRANGER = Identity(bytes(32))


def contact(run):
    return Contact(run, 1, "name", "trainer", ())


def status(run):
    return Status(run, (1, 1), "name", "trainer", "", "waiting", 0, run, None, 0.0, 0, 0, None, None, b"")


@pytest.mark.parametrize(("message", "record"), [(Contacts, contact), (Statuses, status)])
@pytest.mark.parametrize("fault", [None, "altered", "another run"])
def test_only_a_signed_record_of_this_run_is_taken(message, record, fault):
    world = World(0, Rules(10, 4.0, 800, 2.0, 20.0, min_peers=9))
    host, sender = world.add(trains=False), world.add(trains=False)
    world.run_for(2)
    signed = STRANGER.sign(record(bytes(32) if fault == "another run" else world.manifest.id))
    sent = replace(signed, name="other") if fault == "altered" else signed

    def neighbours_after(seconds):
        world.run_for(seconds)
        return [report.peers for _, report in host.reports if isinstance(report, Linked)][-1]

    host.handle(Received(sender.identity.key, message((sent,))))

    assert neighbours_after(30) == ([] if fault else [sender.identity.peer_id])
    assert neighbours_after(60) == [sender.identity.peer_id]
