"""Traffic on a capped node's network interface, headers and all, while it moves a checkpoint."""

import argparse
import json
import sys
import tempfile
import time

from tests import netns
from tests.harness import Swarm, until

RUN = '[model]\npreset = "small"\n[swarm]\nmin_peers = 9\n'


def counted(internet, namespace, direction):
    [link] = json.loads(internet.inside(namespace, "ip", "-json", "-stats", "link", "show", "eth0"))
    return link["stats64"][direction]["bytes"]


def measure(internet, swarm, direction, megabits, seconds):
    near, far = internet.public_host(), internet.public_host()
    for namespace in (near, far):  # or the kernel would count one header for each 64 kB
        internet.inside(namespace, "ip", "link", "set", "eth0", "gso_max_segs", "1")
    cap = ["--max-upload" if direction == "tx" else "--max-download", f"{megabits:g}Mbit"]
    host = swarm.host(RUN, *cap * (direction == "tx"), namespace=near)
    swarm.peer("peer", host.address, *cap * (direction == "rx"), namespace=far)
    capped = near if direction == "tx" else far
    until(lambda: counted(internet, capped, direction) > 600_000, "the download to start")
    time.sleep(seconds / 4)
    before, started = counted(internet, capped, direction), time.monotonic()
    time.sleep(seconds)
    rate = (counted(internet, capped, direction) - before) * 8 / (time.monotonic() - started)
    print(f"{cap[0]} {cap[1]}: {rate / (megabits * 1e6):.3f} of the cap", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, nargs="+", default=[2, 5])
    parser.add_argument("--seconds", type=float, default=12)
    args = parser.parse_args()
    if reason := netns.why_unavailable():
        sys.exit(reason)
    for direction in ("tx", "rx"):
        for megabits in args.megabits:
            with (
                tempfile.TemporaryDirectory() as folder,
                netns.Internet() as internet,
                Swarm(folder) as swarm,
            ):
                measure(internet, swarm, direction, megabits, args.seconds)


if __name__ == "__main__":
    main()
