"""A real node, transport and gossip around a stand-in model, so that one machine can run dozens."""

import argparse
import asyncio
import json
import os
import sys
import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from distro_swarm.console.serving import serve
from distro_swarm.core import jobs
from distro_swarm.core.config import Config
from distro_swarm.net.fetch.requests import Fetcher
from distro_swarm.node.launch import Network, build_node
from distro_swarm.node.worker.executor import Executor
from distro_swarm.protocol.address import Endpoint, parse_addresses
from distro_swarm.protocol.manifest import Manifest, Rules
from distro_swarm.sim.model import Model, put_weights
from distro_swarm.store.home import open_home
from distro_swarm.transport import link

WEIGHT_BYTES = 1_000
PORT = 31337


def say(**event):
    sys.stdout.write(json.dumps(event | {"at": time.time()}) + "\n")
    sys.stdout.flush()


class StandInWorker:
    """Sleeps through a batch, and sends random bytes."""

    def __init__(self, compute_seconds):
        self._seconds, self._stop = compute_seconds, threading.Event()

    def start(self, manifest, blobs, deliver):
        self._manifest, self._deliver = manifest, deliver
        self._executor = Executor(Model(manifest, blobs.store, WEIGHT_BYTES, {}), blobs.store)

    def submit(self, job):
        self._stop.clear()
        if isinstance(job, jobs.Train):
            threading.Thread(target=self._train, daemon=True).start()
        else:
            self._deliver(self._executor.perform(job))

    def _train(self):
        started = time.time()
        self._stop.wait(self._seconds)
        say(event="trained", since=started)
        self._deliver(jobs.Trained(os.urandom(self._manifest.payload_bytes), 1, 1.0))

    def wrap_up(self):
        self._stop.set()

    close = wrap_up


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


def count_distinct_data():
    """Returns the sizes, by hash, of what this node has fetched at least once."""
    sizes, on_data = {}, Fetcher.on_data

    def counting(self, peer, data, now):
        sizes[hash(data.body)] = len(data.body)
        on_data(self, peer, data, now)

    Fetcher.on_data = counting
    return sizes


def found(home, rules, payload_bytes):
    weights = put_weights(home.blobs, bytes(32), WEIGHT_BYTES)
    manifest = Manifest("links", os.urandom(32), rules, {}, {}, 250, payload_bytes, weights, (), ())
    home.adopt(home.run_key().sign(manifest))


def main(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("home", type=Path)
    parser.add_argument("host")
    parser.add_argument("--join")
    parser.add_argument("--rules", type=json.loads)
    parser.add_argument("--payload", type=int)
    parser.add_argument("--compute", type=float)
    parser.add_argument("--delay", type=float, default=0)
    parser.add_argument("--hub", action="store_true")
    args = parser.parse_args(arguments)
    if args.delay:
        delay_writes(args.delay)
    distinct = count_distinct_data()
    here = Endpoint(args.host, PORT)
    network = Network(listen=here, announce=(here,), port_map=False, hub=args.hub)
    if args.join:
        network = replace(network, seeds=tuple(parse_addresses([args.join])))
    with open_home(args.home) as home:
        if args.rules:
            found(home, msgspec.convert(msgspec.structs.astuple(Rules(**args.rules)), Rules), args.payload)
        worker = StandInWorker(args.compute) if args.compute else None
        config = Config(worker is not None, seeds=network.seeds)

        def report(one):
            say(**msgspec.to_builtins(one), distinct=sum(distinct.values()))

        serve(lambda _: build_node(home, network, config, worker, report), report)
