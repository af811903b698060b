"""`llama-1.2b` in a real run on a CPU: bytes sent for each update, and the peer's peak memory.

It needs 40 GB of free disk. With --max-memory 4GB the peer streams the model from mapped files.
"""

import argparse
import json
import os
import re
import tempfile
import time
from pathlib import Path

from tests.harness import Swarm

RUN = """
[run]
rounds = 100
[model]
preset = "{preset}"
context = {context}
[data]
path = {data}
[optimizer]
whiten = {whiten}
[swarm]
token_cap = {context}
round_seconds = 300
grace_seconds = 5
"""
HOUR = 3_600


def peak_bytes(process):
    statuses = (Path(f"/proc/{one.pid}/status").read_text() for one in process.family())
    return sum(1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="llama-1.2b")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-memory", help="default: 13.25GB on a CPU, and 8GB on a GPU")
    parser.add_argument("--no-whiten", action="store_true", help="whitening takes a CPU core minutes a round")
    args = parser.parse_args()
    run = RUN.format(
        preset=args.preset,
        context=args.context,
        data=json.dumps(os.__file__),
        whiten=json.dumps(not args.no_whiten),
    )
    with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
        host = swarm.host(run)
        address = host.wait_for("listening", timeout=HOUR)["address"]
        print(f"founded with a peak of {peak_bytes(host) / 1e9:.2f} GB", flush=True)
        flags = ["--device", args.device, "--threads", args.threads]
        limit = args.max_memory or ("13.25GB" if args.device == "cpu" else "8GB")
        peer = swarm.peer("peer", address, *flags, "--max-memory", limit, env={})
        parameters, seen = peer.wait_for("joined")["parameters"], {}
        for number in range(1, args.rounds + 1):
            done = peer.wait_for("round", round=number, timeout=HOUR)
            seen[number] = time.monotonic(), host.wait_for("round", round=number, timeout=HOUR)["received"]
            print(
                f"round {number}: loss {done['loss']:.3f}, peak {peak_bytes(peer) / 1e9:.2f} GB", flush=True
            )
        seconds, sent = ((b - a) / (args.rounds - 1) for a, b in zip(seen[1], seen[args.rounds], strict=True))
        print(f"{parameters:,} parameters; {seconds:.0f} s a round")
        print(f"{sent:,.0f} bytes sent a round, every message counted: {2 * parameters / sent:.1f}×")
        print(f"peak host memory with the daemon: {peak_bytes(peer) / parameters:.2f} bytes per parameter")


if __name__ == "__main__":
    main()
