"""Three peers alone, and then beside a fourth that is ten times slower.

Every peer is stopped and continued 20 times a second, so that each has a fixed share of a core.
"""

import argparse
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress

from tests.harness import Swarm, agreed_round, landed_updates

PERIOD = 0.05
FAST_SHARE, SLOW_SHARE = 0.5, 0.05


def runs(scale):
    return {
        "rounds of fixed time": f"round_seconds = {2 * scale}\ntoken_cap = 1000000\n",
        "rounds of fixed batches": (
            f"round_seconds = {10 * scale}\ntoken_cap = {int(8192 * scale)}\ngrace_seconds = {scale}\n"
        ),
    }


def throttle(process, share):
    def cycle():
        with suppress(ProcessLookupError):
            while process.status is None:
                os.kill(process.pid, signal.SIGSTOP)
                time.sleep(PERIOD * (1 - share))
                os.kill(process.pid, signal.SIGCONT)
                time.sleep(PERIOD * share)

    threading.Thread(target=cycle, daemon=True).start()


def round_rate(peer, rounds):
    first = peer.wait_for_round(peer.round + 2)["round"]
    started = time.monotonic()
    peer.wait_for("round", round=first + rounds, timeout=1800)
    return rounds / (time.monotonic() - started)


def measure(swarm, settings, rounds):
    host = swarm.host(
        f'[run]\nrounds = 1000\n[model]\npreset = "tiny"\n[swarm]\ncheckpoint_every = 1000\n{settings}'
    )
    fast = [swarm.peer(f"fast{number}", host.address) for number in range(3)]
    agreed_round(fast)
    for peer in fast:
        throttle(peer, FAST_SHARE)
    alone = round_rate(fast[0], rounds)
    slow = swarm.peer("slow", host.address)
    slow.wait_for("landed")
    throttle(slow, SLOW_SHARE)
    skipped = len(slow.events("published")) + 1
    together = round_rate(fast[0], rounds)
    sent, usual = slow.events("published")[skipped:], fast[0].events("published")[-rounds:]
    host.wait_for_round(host.round + 4)
    landed = landed_updates(host.home)
    speeds = [sum(update["tokens"] for update in updates) for updates in (usual, sent)]
    return (
        f"round rate {together / alone:.3f} of that without it; "
        f"{sum(update['update'] in landed for update in sent)} of its {len(sent)} updates landed; "
        f"it did 1/{speeds[0] / max(speeds[1], 1):.0f} of a fast peer's tokens"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="in each half")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the length of a round")
    args = parser.parse_args()
    for name, settings in runs(args.scale).items():
        with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
            print(f"{name}: {measure(swarm, settings, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
