"""Real nodes on shaped links: the DisTrO report's case, with payloads and links scaled down together.

Without overlap, a round is a batch and then an exchange, so the exchange can be timed alone. Needs root.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from tests import netns
from tests.harness import Swarm, until

NODE = "benchmarks.swarm.stand_in"
UPDATE_BYTES, DOWN, UP = 2_800_000, 100e6 / 8, 10e6 / 8
TIMEOUT = 1_800


def cpu_seconds(node):
    return sum(sum(one.cpu_times()[:2]) for one in node.family())


def wire_bytes(node):
    """Received and sent on its interface, with every header and acknowledgement."""
    counts = Path(f"/proc/{node.pid}/net/dev").read_text().partition("eth0:")[2].split()
    return int(counts[0]), int(counts[8])


def measure(peers, scale, slowdown, rounds, *, hub, compute=None, delay=0.0):
    payload, down, up = UPDATE_BYTES // scale, DOWN / scale / slowdown, UP / scale / slowdown
    floor = max((peers - 1) * payload / down, payload / up) if hub else (peers - 1) * payload / up
    grace = max((1.6 if hub else 2) * floor, 3 * payload / up)
    rules = {"rounds": 1_000, "round_seconds": max(60, 2 * floor), "token_cap": 1, "grace_seconds": grace}
    rules |= {"patience_seconds": 4 * grace + 60, "min_peers": peers, "overlap": compute is not None}
    with (
        tempfile.TemporaryDirectory() as folder,
        netns.Internet(is_large=True) as net,
        Swarm(folder) as swarm,
    ):

        def start(name, *flags):
            where = net.public_host()
            arguments = (
                swarm.folder / name,
                net.addresses[where],
                "--delay",
                delay,
                *flags,
            )
            return swarm.start(NODE, *arguments, name=name, namespace=where), where

        host, hosts_place = start(
            "host", "--rules", json.dumps(rules), "--payload", payload, *["--hub"] * hub
        )
        started = [start(f"peer{n}", "--join", host.address, "--compute", compute or 1) for n in range(peers)]
        nodes, places = zip(*started, strict=True)
        # Handshakes do not scale down with the links, so those are shaped once round 1 has been exchanged.
        until(lambda: all(wire_bytes(node)[0] > (peers - 1) * payload for node in nodes), "round 1", TIMEOUT)
        for where in places if hub else (hosts_place, *places):
            net.shape(where, up, down)

        def reach(round_):
            events = [node.wait_for("round", round=round_, timeout=TIMEOUT) for node in nodes]
            wire = fmean(wire_bytes(node)[1] for node in nodes)
            return events, wire, fmean(map(cpu_seconds, nodes)), cpu_seconds(host)

        warm = 2 if hub else 1  # in round 2, peers learn the hub's speed
        (first, *before), (last, *after) = reach(warm), reach(warm + rounds)
        wire, peer_cpu, host_cpu = ((end - begin) / rounds for begin, end in zip(before, after, strict=True))
        spans = list(zip(nodes, first, last, strict=True))
        updates = (last[0]["updates"] - first[0]["updates"]) / rounds
        seconds = median(end["at"] - begin["at"] for _, begin, end in spans) / rounds
        sent, received = (
            fmean(b[key] - a[key] for _, a, b in spans) / rounds for key in ("sent", "received")
        )
        result = {"peers": peers, "delay": 2 * delay, "updates": updates, "round_seconds": seconds}
        if hub:  # without one, peers end a round too far apart to read their interfaces at one time
            result["sent_on_the_wire"] = wire / payload
        if compute:
            result["busy"] = fmean(busy_share(node, a["at"], b["at"]) for node, a, b in spans)
        else:
            result |= {"exchange_seconds": seconds - 1, "exchange_over_floor": (seconds - 1) / floor}
        result |= {
            "sent_over_update": sent / payload,
            "received_over_needed": received / ((updates - updates / peers) * payload),
            "peer_cpu_seconds": peer_cpu,
            "host_cpu_seconds": host_cpu,
        }
    print(json.dumps({"hub": hub} | {key: round(value, 3) for key, value in result.items()}), flush=True)
    return result


def busy_share(node, begin, end):
    """From the end of its last batch before `begin` to the end of its last before `end`."""
    batches = [one for one in node.events("trained") if one["at"] <= end]
    since = max(one["at"] for one in batches if one["at"] <= begin)
    busy = sum(one["at"] - one["since"] for one in batches if one["at"] > since)
    return busy / (batches[-1]["at"] - since)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["hub", "busy", "gossip"])
    parser.add_argument("--peers", type=int, nargs="+", default=[32])
    parser.add_argument("--scale", type=int, default=5, help="divides payloads and links")
    parser.add_argument("--slowdown", type=float, default=5, help="divides links again, for lack of cores")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--delay", type=float, default=0, help="seconds added to a message, each way")
    parser.add_argument("--exchange", type=float, help="for busy: seconds, if the hub case has been run")
    args = parser.parse_args()
    if reason := netns.why_unavailable():
        sys.exit(reason)
    for peers in args.peers:
        case = (peers, args.scale, args.slowdown, args.rounds)
        if args.case == "busy":
            compute = args.exchange or measure(*case, hub=True)["exchange_seconds"]
            measure(*case, hub=True, delay=0.05, compute=compute)
        else:
            measure(*case, hub=args.case == "hub", delay=args.delay)


if __name__ == "__main__":
    main()
