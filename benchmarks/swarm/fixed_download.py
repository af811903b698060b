"""A whole simulated run with `round_payloads`: real cores, a 1.2B model's payloads, home links and no hub."""

import argparse
import gc
import json
import time
from functools import cache
from statistics import fmean
from typing import ClassVar

from distro_swarm.core.config import Config
from distro_swarm.ledger.batch import MEASURED_ROUNDS
from distro_swarm.ledger.chain import genesis
from distro_swarm.protocol.manifest import Rules
from distro_swarm.protocol.records import Update
from distro_swarm.sim.machine import Hardware, Machine
from distro_swarm.sim.world import World, share_landed
from distro_swarm.store.log import Log
from distro_swarm.train.runfile.rules import times_for

from .sizes import share_signature_checks

WHOLE_BYTES = 2_800_000
ROUND_SECONDS = 120.0
HOME = Hardware(ROUND_SECONDS, upload=10e6 / 8, download=100e6 / 8)
# Payloads are smaller until the swarm's size is known, and a batch begins a round before it is sealed.
FIRST_FULL_ROUND = MEASURED_ROUNDS + 2


class SharingLog(Log):
    """All these logs hold one copy of a payload between them. A thousand would not fit in memory."""

    payloads: ClassVar[dict[bytes, bytes]] = {}

    def put_update(self, update, payload):
        payload = self.payloads.setdefault(update.id, payload)
        super().put_update(update, payload if len(update.pieces) > 1 else update.id)

    def sole_piece(self, **key):
        return self.payloads.get(super().sole_piece(**key), b"")

    def _inline(self, update):
        return self.payloads.get(super()._inline(update), b"")


class SharingMachine(Machine):
    def __init__(self, world, *arguments):
        super().__init__(world, *arguments)
        self.log = SharingLog(":memory:")
        self.log.start(genesis(world.manifest))


def measure(size, round_payloads, rounds):
    times = times_for(ROUND_SECONDS, None)
    rules = Rules(rounds, token_cap=1_024, **times, min_peers=size, round_payloads=round_payloads)
    world, peers = World(0, rules, payload_bytes=WHOLE_BYTES), []
    world.add(trains=False, kind=SharingMachine, config=Config(trains=False, hub=False))
    for _ in range(size):
        peers.append(world.add(HOME, kind=SharingMachine, via=world.random.sample(peers, min(len(peers), 2))))
    ports = [world.network.ports[peer] for peer in peers]
    for round_ in range(1, rounds + 1):
        before, began, cpu = [port.received for port in ports], world.clock.now, time.process_time()
        world.run(lambda round_=round_: all(peer.round >= round_ for peer in peers))
        received = [port.received - earlier for port, earlier in zip(ports, before, strict=True)]
        updates = peers[0].log.read(round_)[1]
        yield {
            "round": round_,
            "updates": len(updates),
            "seconds": round(world.clock.now - began),
            "payload_bytes": sum(update.size for update in updates),
            "mean_received": round(fmean(received)),
            "most_received": max(received),
            "cpu_seconds": round((time.process_time() - cpu) / size, 3),
        }
    applied = world.finish()  # fails unless all end with the same chain and weights
    yield {
        "finished": sum(peer.has_finished for peer in peers),
        "share_landed": share_landed(peers, applied),
        "bans": len(world.network.bans),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[64, 1_000])
    parser.add_argument("--round-payloads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=FIRST_FULL_ROUND)
    args = parser.parse_args()
    share_signature_checks()
    Update.decode = cache(Update.decode)  # and one copy of each record
    gc.set_threshold(100_000)  # or collecting takes much of the time
    for size in args.sizes:
        for row in measure(size, args.round_payloads, args.rounds):
            print(json.dumps({"peers": size} | row), flush=True)


if __name__ == "__main__":
    main()
