"""A real node, transport and gossip around a stand-in model, so that one machine can run dozens."""

import argparse
import asyncio
import json
import os
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from distro_swarm.console.serving import serve
from distro_swarm.core import jobs
from distro_swarm.core.config import Config
from distro_swarm.node.launch import Network, build_node
from distro_swarm.node.node import Extras
from distro_swarm.node.resources.budget import Room
from distro_swarm.node.worker.chores import Chores
from distro_swarm.node.worker.executor import Executor
from distro_swarm.protocol.address import Endpoint, parse_addresses
from distro_swarm.protocol.manifest import Manifest, Rules
from distro_swarm.protocol.origin import Origin
from distro_swarm.protocol.reports import RoundDone
from distro_swarm.sim import model
from distro_swarm.store.home import open_home
from distro_swarm.transport import link

PORT = 31337
BEAT_SECONDS = 0.1


def say(**event):
    sys.stdout.write(json.dumps(event | {"at": time.time()}) + "\n")
    sys.stdout.flush()


class StandInWorker:
    """Sleeps through a batch, and sends random bytes."""

    def __init__(self, compute_seconds):
        self._seconds, self._stop = compute_seconds, threading.Event()

    def start(self, manifest, blobs, deliver, stage):
        self._manifest, self._deliver = manifest, deliver
        self._executor, self._thread = executor_for(manifest, blobs.store), ThreadPoolExecutor(1)

    def submit(self, job):
        self._stop.clear()
        work = self._train if isinstance(job, jobs.Train) else partial(self._executor.perform, job)
        self._thread.submit(work).add_done_callback(
            lambda done: self._deliver(done.exception() or done.result())
        )

    def _train(self):
        started = time.time()
        self._stop.wait(self._seconds)
        say(event="trained", since=started)
        return jobs.Trained(os.urandom(self._manifest.payload_bytes), 1, 1.0)

    def wrap_up(self):
        self._stop.set()

    def close(self):
        self._stop.set()
        self._thread.shutdown()


class StandInChores(Chores):
    def replay(self, chore):
        return model.replay(executor_for(self._manifest, self._home.blobs), chore).weights

    def _recreate(self, blob):
        model.put_weights(self._home.blobs, model.FIRST_STATE, 4 * self._manifest.parameters)


class Forgetful(dict):
    def __setitem__(self, key, value):
        """The simulator's history of weights would grow for as long as the run."""


def executor_for(manifest, blobs):
    return Executor(model.Model(manifest, blobs, 4 * manifest.parameters, Forgetful()), blobs)


def watch_loop():
    """Keeps the longest that the loop was late: in all, and without the time that it waited for a core."""
    longest, loop = [0.0, 0.0], asyncio.get_running_loop()
    counters = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def queued_seconds():
        return int(os.pread(counters, 100, 0).split()[1]) / 1e9

    def beat(due, before):
        late, queued = time.monotonic() - due, queued_seconds()
        longest[:] = max(longest[0], late), max(longest[1], late - (queued - before))
        loop.call_later(BEAT_SECONDS, beat, time.monotonic() + BEAT_SECONDS, queued)

    loop.call_later(2, lambda: beat(time.monotonic(), queued_seconds()))  # once the node has started
    return longest


def delay_writes(seconds):
    """For kernels without netem. It delays messages, and so not TCP's own acknowledgements."""
    write_now, waiting = asyncio.StreamWriter.write, deque()

    def deliver():
        writer, data = waiting.popleft()
        if not writer.is_closing():
            write_now(writer, data)

    def write_later(writer, data):
        waiting.append((writer, data))
        asyncio.get_running_loop().call_later(seconds, deliver)

    def init(self, stream, scheduler, plain=link.Link.__init__):
        stream.writer.write = partial(write_later, stream.writer)
        plain(self, stream, scheduler)

    link.Link.__init__ = init


def manifest_for(rules, payload_bytes, weight_bytes, weights=bytes(32)):
    sizes = weight_bytes // 4, payload_bytes
    return Manifest(
        "links", os.urandom(32), rules, {}, {}, *sizes, weights, (), (), origins=(Origin(weights, ()),)
    )


def found(home, rules, payload_bytes, weight_bytes):
    weights = model.put_weights(home.blobs, model.FIRST_STATE, weight_bytes)
    home.adopt(home.run_key().sign(manifest_for(rules, payload_bytes, weight_bytes, weights)))


def main(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("home", type=Path)
    parser.add_argument("host")
    parser.add_argument("--join")
    parser.add_argument("--rules", type=json.loads)
    parser.add_argument("--payload", type=int)
    parser.add_argument("--weights", type=int, default=1_000)
    parser.add_argument("--max-disk", type=int, default=10**12)
    parser.add_argument("--compute", type=float)
    parser.add_argument("--delay", type=float, default=0)
    parser.add_argument("--hub", action="store_true")
    args = parser.parse_args(arguments)
    if args.delay:
        delay_writes(args.delay)
    here = Endpoint(args.host, PORT)
    network = Network(listen=here, announce=(here,), port_map=False, hub=args.hub)
    if args.join:
        network = replace(network, seeds=tuple(parse_addresses([args.join])))
    with open_home(args.home) as home:
        if args.rules:
            rules = msgspec.convert(msgspec.structs.astuple(Rules(**args.rules)), Rules)
            found(home, rules, args.payload, args.weights)
        worker = StandInWorker(args.compute) if args.compute else None
        config = Config(worker is not None, seeds=network.seeds)
        room, stalls = Room(sys.maxsize, "", args.max_disk, "--max-disk allows"), []
        extras = Extras(find_room=lambda: room, chores=StandInChores)

        def report(one):
            say(**msgspec.to_builtins(one), stalls=stalls[0])
            stalls[0][:] = [0.0, 0.0] if isinstance(one, RoundDone) else stalls[0]

        def build(_):
            stalls.append(watch_loop())
            return build_node(home, network, config, worker, report, extras=extras)

        serve(build, report)
