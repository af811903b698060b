"""A link on a real socket waits as long as its schedule says. The clock is made up."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.net.neighbours import Pace
from distro_swarm.protocol.messages import Data, GetCheckpoint
from distro_swarm.transport import link
from distro_swarm.transport.interface import Stream

BULK = [Data(bytes([number]) * 100_000) for number in range(10)]


@pytest.mark.parametrize(
    ("upload", "download", "pace", "messages", "seconds"),
    [
        (None, None, None, BULK, 0),
        (1e5, None, None, BULK, 10.4),
        (None, 1e5, None, BULK, 10.4),
        (None, None, 1e5, BULK[:1], 0.35),
        (None, None, None, [GetCheckpoint()] * 10, 3),
    ],
)
def test_messages_arrive_whole_after_the_scheduled_waits(
    monkeypatch, upload, download, pace, messages, seconds
):
    clock = SimpleNamespace(now=0.0)

    async def sleep(wait, yield_=asyncio.sleep):
        clock.now += wait
        await yield_(0)

    async def exchange():
        streams = [Stream(b"", *await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
        near, far = map(link.Link, streams, (sender, receiver))
        sending = asyncio.create_task(near.keep_sending())
        for item in (Pace(pace), *messages):
            near.send(item)
        received = [await far.receive() for _ in messages]
        sending.cancel()
        near.close()
        far.close()
        return received

    sender, receiver = LinkScheduler(max_upload=upload), LinkScheduler(max_download=download)
    monkeypatch.setattr(link, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(asyncio, "sleep", sleep)

    assert asyncio.run(exchange()) == messages
    assert clock.now == pytest.approx(seconds, abs=0.05)
    assert sender.sent == receiver.received == sum(len(link.frame(message)) for message in messages)
