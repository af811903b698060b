"""One round of ever larger simulated swarms: real cores, `tiny`'s updates, home links and plain gossip."""

import argparse
import json
import time
from functools import lru_cache
from statistics import fmean

from distro_swarm.protocol import identity
from distro_swarm.protocol.manifest import Rules
from distro_swarm.sim.machine import Hardware
from distro_swarm.sim.world import World

PAYLOAD_BYTES = 1_148
BATCH_SECONDS = 16


def share_signature_checks():
    """All nodes then share one check of each signature, so a CPU figure leaves those out."""
    identity._verify = lru_cache(maxsize=None)(identity._verify.__wrapped__)


def measure(size):
    world = World(0, Rules(1, 30.0, 1_024, 12.0, 100.0, min_peers=size), payload_bytes=PAYLOAD_BYTES)
    world.add(trains=False)
    home, peers = Hardware(BATCH_SECONDS, upload=10e6 / 8, download=100e6 / 8), []
    for _ in range(size):
        peers.append(world.add(home, via=world.random.sample(peers, min(len(peers), 2))))
    world.run(lambda: any(peer.published for peer in peers))

    def totals():
        ports = [world.network.ports[peer] for peer in peers]
        return (
            fmean(one.sent for one in ports),
            fmean(one.received for one in ports),
            time.process_time() / size,
        )

    before = totals()
    world.run(lambda: all(len(peer.core._ledger.pool.updates) == size for peer in peers), 60)
    spread_at = world.clock.now
    world.run(lambda: all(peer.core.view().head.totals.updates == size for peer in peers), 60)
    sent, received, cpu = (end - begin for begin, end in zip(before, totals(), strict=True))
    last_batch = max(peer.published[0][0] for peer in peers)
    return {
        "peers": size,
        "exchange_seconds": round(spread_at - last_batch, 1),
        "sent": round(sent),
        "received": round(received),
        "cpu_seconds": round(cpu, 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[32, 100, 320, 1_000])
    share_signature_checks()
    for size in parser.parse_args().sizes:
        print(json.dumps(measure(size)), flush=True)


if __name__ == "__main__":
    main()
