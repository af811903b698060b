"""Real nodes on shaped links: the DisTrO report's case, with payloads and links scaled down together.

Without overlap, a round is a batch and then an exchange, so the exchange can be timed alone. Needs root.
"""

import argparse
import json
import sys
import tempfile
from statistics import fmean, median

from tests import netns
from tests.harness import Swarm

NODE = "benchmarks.swarm.stand_in"
UPDATE_BYTES, DOWN, UP = 2_800_000, 100e6 / 8, 10e6 / 8
WARM_ROUNDS = 1


def cpu_seconds(process):
    return sum(sum(one.cpu_times()[:2]) for one in process.family())


def measure(peers, scale, slowdown, rounds, *, hub, compute=None, delay=0.0):
    payload, floor = UPDATE_BYTES // scale, slowdown * (peers - 1) * UPDATE_BYTES / DOWN
    grace = floor + 5 if hub else 1.5 * floor * DOWN / UP
    rules = {"rounds": 1_000, "round_seconds": max(60, 2 * floor), "token_cap": 1, "grace_seconds": grace}
    rules |= {"patience_seconds": 4 * grace + 60, "min_peers": peers, "overlap": compute is not None}
    with (
        tempfile.TemporaryDirectory() as folder,
        netns.Internet(is_large=True) as net,
        Swarm(folder) as swarm,
    ):

        def start(name, *flags, shaped=True):
            where = net.public_host()
            if shaped:
                net.shape(where, UP / scale / slowdown, DOWN / scale / slowdown)
            arguments = (swarm.folder / name, net.addresses[where], "--delay", delay, *flags)
            return swarm.start(NODE, *arguments, name=name, namespace=where), where

        flags = ["--rules", json.dumps(rules), "--payload", payload, *["--hub"] * hub]
        host, _ = start("host", *flags, shaped=not hub)
        started = [start(f"peer{n}", "--join", host.address, "--compute", compute or 1) for n in range(peers)]
        nodes, places = zip(*started, strict=True)

        def reach(round_):
            events = [node.wait_for("round", round=round_, timeout=900) for node in nodes]
            wire = fmean(map(net.bytes_sent, places))
            return events, wire, fmean(map(cpu_seconds, nodes)), cpu_seconds(host)

        (first, *before), (last, *after) = reach(WARM_ROUNDS), reach(WARM_ROUNDS + rounds)
        wire, peer_cpu, host_cpu = ((end - begin) / rounds for begin, end in zip(before, after, strict=True))
        spans = list(zip(nodes, first, last, strict=True))
        chain = nodes[0].chain()
        updates = (chain[WARM_ROUNDS + rounds]["updates"] - chain[WARM_ROUNDS]["updates"]) / rounds
        seconds = median(end["at"] - begin["at"] for _, begin, end in spans) / rounds
        sent, received = (
            fmean(b[key] - a[key] for _, a, b in spans) / rounds for key in ("sent", "received")
        )
        result = {
            "peers": peers,
            "hub": hub,
            "delay": 2 * delay,
            "updates": updates,
            "round_seconds": seconds,
        }
        if compute:
            result["busy"] = fmean(busy_share(node, a["at"], b["at"]) for node, a, b in spans)
        else:
            result |= {"exchange_seconds": seconds - 1, "exchange_over_floor": (seconds - 1) / floor}
        result |= {
            "sent_over_update": sent / payload,
            "sent_on_the_wire": wire / payload,
            "received_over_needed": received / (payload * updates * (peers - 1) / peers),
            "peer_cpu_seconds": peer_cpu,
            "host_cpu_seconds": host_cpu,
        }
    print(json.dumps({key: round(value, 3) for key, value in result.items()} | {"hub": hub}), flush=True)
    return result


def busy_share(node, begin, end):
    """From the start of its first batch in that time to the start of its last."""
    batches = [one for one in node.events("trained") if begin - 1 <= one["since"] <= end + 1]
    return sum(one["at"] - one["since"] for one in batches[:-1]) / (
        batches[-1]["since"] - batches[0]["since"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["hub", "busy", "gossip"], help="hub, busy, gossip")
    parser.add_argument("--peers", type=int, nargs="+", default=[32])
    parser.add_argument("--scale", type=int, default=10)
    parser.add_argument("--slowdown", type=int, default=2, help="of the hub cases' links, for lack of cores")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if reason := netns.why_unavailable():
        sys.exit(reason)
    for peers in args.peers:
        if "hub" in args.cases:
            measure(peers, args.scale, args.slowdown, args.rounds, hub=True)
        if "busy" in args.cases:
            exchange = measure(peers, args.scale, args.slowdown, args.rounds, hub=True, delay=0.05)[
                "exchange_seconds"
            ]
            measure(peers, args.scale, args.slowdown, args.rounds + 2, hub=True, delay=0.05, compute=exchange)
        if "gossip" in args.cases:
            measure(peers, args.scale, 1, 1, hub=False)


if __name__ == "__main__":
    main()
