"""How long people wait: the demo, its round rate and its exit; and a first round from behind a router."""

import argparse
import sys
import tempfile
import time

from tests import netns
from tests.harness import PEER, Swarm, small_run


def demo(swarm, rounds):
    started = time.monotonic()
    process = swarm.start(PEER, "demo", "--rounds", rounds, "--json", env={})
    process.wait_for_round(1)
    first, peers = time.monotonic(), [child for child in process.family() if "join" in child.cmdline()]
    process.wait_for("round", round=rounds, timeout=1800)
    last = time.monotonic()
    while any(peer.is_running() and peer.status() != "zombie" for peer in peers):
        time.sleep(0.05)
    exited = time.monotonic()
    assert process.wait() == 0
    print(f"three peers: {(rounds - 1) / (last - first):.1f} rounds/s")
    print(f"they all exit {exited - last:.1f} s after the last round")
    print(f"the whole demo: {time.monotonic() - started:.0f} s; {process.wait_for('demo')}")


def routers(swarm):
    with netns.Internet() as internet:
        address = swarm.host(small_run(10**6), namespace=internet.public_host()).address
        homes = {kind: internet.home_host(symmetric=kind == "symmetric") for kind in ("cone", "symmetric")}
        started = time.monotonic()
        peers = [swarm.peer(kind, address, namespace=home, env={}) for kind, home in homes.items()]
        for peer in peers:
            peer.wait_for("landed")
        print(f"behind routers: both have landed an update {time.monotonic() - started:.1f} s after join")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400, help="of the demo")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
        demo(swarm, args.rounds)
        if reason := netns.why_unavailable():
            sys.exit(reason)
        routers(swarm)


if __name__ == "__main__":
    main()
