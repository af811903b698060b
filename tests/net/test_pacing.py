"""An own upload leaves room on the uplink while the others' updates come in."""

import asyncio
from types import SimpleNamespace

import pytest

from distro_swarm.protocol.limits import PIECE_BYTES
from distro_swarm.protocol.manifest import Rules
from distro_swarm.sim.machine import Hardware
from distro_swarm.sim.world import World
from distro_swarm.transport import link
from distro_swarm.transport.bandwidth import Meter


def test_a_paced_write_goes_in_timed_slices_until_the_pace_is_lifted(monkeypatch):
    written, now, paces = [], [0.0], iter([link.PACED_BYTES, 2 * link.PACED_BYTES, None])

    async def sleep(seconds=0):
        now[0] += seconds

    monkeypatch.setattr(link, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(link, "asyncio", SimpleNamespace(sleep=sleep))
    writer = SimpleNamespace(write=lambda part: written.append((now[0], part)), drain=sleep)
    line = link.Link(SimpleNamespace(peer=b"", reader=None, writer=writer), Meter())
    frames = bytes(range(256)) * 256

    asyncio.run(line.write_paced(frames, lambda: next(paces)))

    assert [at for at, _ in written] == [0, 1, 1.5]
    assert b"".join(part for _, part in written) == frames


def test_only_an_upload_to_a_hub_is_paced_and_it_stays_ahead_of_the_download():
    peers, download, paces = 16, 5e6, []
    world = World(1, Rules(4, 4.0, 800, 8.0, 40.0, min_peers=peers), payload_bytes=8 * PIECE_BYTES)
    hub = world.add(Hardware(upload=1e9, download=1e9), trains=False)
    me, *others = (world.add(Hardware(4, upload=1e6, download=download)) for _ in range(peers))
    world.run(lambda: world.round >= 2)

    def watch():
        paces.append(me.core.upload_pace(hub.identity.key))
        assert not any(me.core.upload_pace(other.identity.key) for other in others)
        return world.round >= 4

    world.run(watch)

    assert None in paces
    assert min(filter(None, paces)) == pytest.approx(1.6 * download / (peers - 1), rel=0.5)
