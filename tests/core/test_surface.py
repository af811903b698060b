"""What the rest of the program may see of the core, and what the core and the rest may import."""

import graphlib
import subprocess
import sys

import grimp
import msgspec
import pytest

from distro_swarm.core import events
from distro_swarm.core.core import WakeAt
from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.net.neighbours import Send
from distro_swarm.node.status import Hardware, SelfReport
from distro_swarm.protocol.messages import GetStatuses, Statuses
from tests.sim.builders import world_of


@pytest.fixture
def swarm():
    world, peers = world_of(2)
    world.run(lambda: world.round >= 3)
    return world, peers


def test_the_core_offers_only_handle_and_view(swarm):
    for machine in swarm[0].machines.values():
        assert [name for name in dir(machine.core) if not name.startswith("_")] == ["handle", "view"]
        assert not hasattr(machine.core, "ledger")


def test_a_view_cannot_be_changed(swarm):
    view = swarm[1][0].core.view()
    link = next(iter(view.neighbours.values()))
    for owner, name in (view, "chain"), (view.position, "state"), (link, "head"), (view.catch_up, "links"):
        with pytest.raises(AttributeError):
            setattr(owner, name, None)
    assert not any(isinstance(one, list | dict | set) for one in msgspec.structs.astuple(view))


def status_of(machine):
    report = SelfReport(machine.world.manifest.rules, machine.identity, LinkScheduler(), Hardware())
    return report.status(machine.core.view())


def test_later_events_leave_a_view_as_it_was(swarm):
    world, (peer, other) = swarm

    def facts(view):
        return (
            view.head.id,
            view.position.state,
            view.checkpoints,
            {key: link.head for key, link in view.neighbours.items()},
            set(view.statuses),
            view.orders,
        )

    before = facts(view := peer.core.view())
    other.handle(events.OwnStatus(status_of(other), asks_others=False))
    world.order("extend", 70)
    world.run(lambda: world.round >= 15)

    assert facts(view) == before
    assert all(old != new for old, new in zip(before, facts(peer.core.view()), strict=True))


@pytest.mark.parametrize("asks_others", [False, True])
def test_a_status_goes_out_as_actions(swarm, asks_others):
    peer = swarm[1][0]
    status, neighbours = status_of(peer), peer.core.view().neighbours
    actions = peer.core.handle(events.OwnStatus(status, asks_others), peer.now)

    assert len(neighbours) == 2
    for key in neighbours:
        assert Send(key, Statuses((status,))) in actions
        assert (Send(key, GetStatuses()) in actions) == asks_others


def test_every_tick_asks_for_the_next_even_if_it_came_early(swarm):
    peer = swarm[1][0]
    for _ in range(2):
        [wake] = [one for one in peer.core.handle(events.Tick(), peer.now) if isinstance(one, WakeAt)]
        assert wake.at > peer.now


def test_the_core_loads_without_torch():
    """import-linter does not count the `__init__` of a package that a module is imported from."""
    code = "import sys, distro_swarm.core.core; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("distro_swarm", "peer", "bootstrap", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "distro_swarm.core.core" in imports["distro_swarm.node.node"]
    graphlib.TopologicalSorter(imports).prepare()  # its error names the circle
