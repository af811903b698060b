"""How many bytes one core of a hub serves in a second of its own time.

The hub is the product's core, log and links on one event loop. A second process plays its peers, over local
sockets: each subscribes, uploads one update, and reads all the others'. The transport's
daemon, which encrypts on other cores, is left out.
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import tempfile
import time
from contextlib import closing
from pathlib import Path
from random import Random

from distro_swarm.core import events
from distro_swarm.core.config import Config
from distro_swarm.core.core import Core, WakeAt
from distro_swarm.net.link_scheduler import LinkScheduler
from distro_swarm.net.neighbours import LinkAction
from distro_swarm.protocol import messages
from distro_swarm.protocol.codec import value_at
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.limits import PIECE_BYTES
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.records import Update, piece_hashes
from distro_swarm.store.home import Home
from distro_swarm.transport import loop as event_loop
from distro_swarm.transport.connections import Connections
from distro_swarm.transport.interface import Stream
from distro_swarm.transport.link import frame

from .stand_in import found

STEP_SECONDS = 0.05  # between two of a peer's pieces, as on a 10 Mbit/s uplink


class Peer(asyncio.BufferedProtocol):
    """Reads frames without copying a piece, or it would be the slower side."""

    def __init__(self, manifest, update, payload, peers, done):
        self._manifest, self._update, self._payload, self._done = manifest, update, payload, done
        self._buffer, self._end, self._uploads = bytearray(1 << 20), 0, []
        self._lacking = (peers - 1) * (1 + len(update.pieces))

    def connection_made(self, transport):
        self._send = lambda message: transport.write(frame(message))
        self._send(messages.Hello.of(self._manifest, None))
        self._send(messages.Subscribe(True))
        self._beat()

    def _beat(self):
        self._send(messages.Head(self._manifest.id, 0, 0, 0))
        asyncio.get_running_loop().call_later(10, self._beat)

    def publish(self):
        self._send(messages.Fresh(self._update.id, len(self._update.pieces)))
        self._upload()

    def _upload(self):
        if self._uploads:
            at = PIECE_BYTES * self._update.pieces.index(self._uploads.pop(0))
            self._send(messages.Data(self._payload[at : at + PIECE_BYTES]))
        asyncio.get_running_loop().call_later(STEP_SECONDS, self._upload)

    def get_buffer(self, _):
        return memoryview(self._buffer)[self._end :]

    def buffer_updated(self, count):
        start, self._end, buffer = 0, self._end + count, self._buffer
        while (
            self._end - start >= 4
            and (end := start + 4 + int.from_bytes(buffer[start : start + 4])) <= self._end
        ):
            if buffer[start + 5 : start + 14] == b"\xa8streamed":
                self._lacking -= 1
                if not self._lacking:
                    self._done.set_result(None)
            elif value_at(body := bytes(buffer[start + 4 : end]), 0) == "want":
                if (ids := messages.decode_message(body).ids) == (self._update.id,):
                    self._send(messages.Data(self._update.encode()))
                else:
                    self._uploads += ids
            start = end
        buffer[: self._end - start], self._end = buffer[start : self._end], self._end - start


def play_peers(manifest, keys, sockets, start):
    async def play():
        loop, blank, peers = asyncio.get_running_loop(), bytes(32), []
        payloads = [os.urandom(manifest.payload_bytes) for _ in keys]
        own = [
            key.sign(
                Update(manifest.id, manifest.id, 1, 1, 1.0, blank, blank, len(payload), piece_hashes(payload))
            )
            for key, payload in zip(keys, payloads, strict=True)
        ]
        ends = [loop.create_future() for _ in keys]
        for update, payload, done, one in zip(own, payloads, ends, sockets, strict=True):
            peers.append(peer := Peer(manifest, update, payload, len(keys), done))
            await loop.create_unix_connection(lambda peer=peer: peer, sock=one)
        await asyncio.sleep(1)
        start.set()
        for peer in peers:
            peer.publish()
        await asyncio.wait_for(asyncio.gather(*ends), 900)

    event_loop.run(play())


async def serve(home, keys, sockets, start, peers):
    loop, traffic, tasks = asyncio.get_running_loop(), LinkScheduler(), []
    core = Core(
        home.manifest,
        home.identity(),
        home.log,
        home.blobs,
        Config(False, hub=True),
        Random(),
        time.monotonic(),
    )

    def dispatch(event):
        for action in core.handle(event, time.monotonic()):
            if isinstance(action, LinkAction):
                connections.perform(action)
            elif isinstance(action, WakeAt):
                loop.call_later(action.at - time.monotonic() + 0.001, dispatch, events.Tick())

    def spawn(work):
        tasks.append(loop.create_task(work))
        return tasks[-1]

    hello = messages.Hello.of(home.manifest, None)
    connections = Connections(hello, None, None, traffic, dispatch, spawn, print)
    for key, one in zip(keys, sockets, strict=True):
        spawn(connections.accept(Stream(key.key, *await asyncio.open_unix_connection(sock=one))))
        while len(core.view().neighbours) <= keys.index(key):
            await asyncio.sleep(0.001)
    await asyncio.to_thread(start.wait)
    began = time.process_time()
    await asyncio.to_thread(peers.join)
    assert peers.exitcode == 0
    return traffic.sent, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=200)
    parser.add_argument("--payload", type=int, default=2_800_000, help="bytes")
    args = parser.parse_args()
    keys, pairs = [Identity() for _ in range(args.peers)], [socket.socketpair() for _ in range(args.peers)]
    near, far = zip(*pairs, strict=True)
    with tempfile.TemporaryDirectory() as folder, closing(Home(Path(folder))) as home:
        found(home, Rules(10, 600.0, 1, 600.0, 3_600.0, min_peers=args.peers), args.payload, 1_000)
        forks = multiprocessing.get_context("fork")
        peers = forks.Process(target=play_peers, args=(home.manifest, keys, far, start := forks.Event()))
        peers.start()
        sent, seconds = event_loop.run(serve(home, keys, near, start, peers))
    print(
        f"A round of {args.peers} peers: {sent / 1e9:.2f} GB in {seconds:.1f} CPU-seconds, "
        f"{sent / seconds / 1e6:.0f} MB/s, {seconds / sent * PIECE_BYTES * 1e6:.0f} µs a piece."
    )


if __name__ == "__main__":
    main()
