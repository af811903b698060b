"""Real peers that hold one of three stages, against peers with the whole model.

loss: held-out loss on as many tokens. size: memory and download. links: speed on shaped links, as root.
"""

import argparse
import json
import os
import tempfile
import time

from distro_swarm.train import prepare
from tests import netns
from tests.harness import Swarm

from .large_model import peak_bytes

HOUR = 3_600
STAGES = (1, 2, 3)


def run_file(rounds, model, **swarm):
    settings = "".join(f"{key} = {value}\n" for key, value in swarm.items())
    return f"[run]\nrounds = {rounds}\n[model]\n{model}\n[swarm]\n{settings}"


def stage_peers(swarm, name, address, stages, **options):
    return [swarm.peer(f"{name}-{at}", address, "--stage", one, **options) for at, one in enumerate(stages)]


def loss(swarm, args):
    model, pace = (
        'preset = "tiny"\nlayers = 3',
        {"round_seconds": args.round_seconds, "grace_seconds": args.round_seconds / 4},
    )

    def outcome(name, host, peers):
        for peer in peers:
            peer.finish(timeout=HOUR)
        tokens = host.wait_for("round", round=args.rounds)["tokens"]
        found = swarm.command("eval", "--home", host.home, "--json", "--limit", 2_048).wait_for("evaluated")
        print(f"{name}: held-out loss {found['loss']:.4f} after {tokens:,} tokens", flush=True)
        return found["loss"], tokens

    host = swarm.host(
        run_file(args.rounds, model, stages=3, token_cap=1_024, min_peers=6, **pace), name="cut"
    )
    staged, tokens = outcome(
        "2 peers for each stage", host, stage_peers(swarm, "cut", host.address, STAGES * 2)
    )
    cap = 128 * max(1, round(tokens / args.rounds / 2 / 128))
    host = swarm.host(run_file(args.rounds, model, token_cap=cap, min_peers=2, **pace), name="uncut")
    whole, _ = outcome("2 whole peers", host, [swarm.peer(f"uncut-{at}", host.address) for at in range(2)])
    print(f"stages / whole: {staged / whole:.4f}")


def without_seeds():
    """As for weights from a file: a preset's own are made from a seed, and never downloaded."""
    prepare._sources = lambda *_: {}


def size(swarm, args):
    """A peer of a model with almost no weights shows what the program itself takes."""
    data, peaks = f"context = 32\n[data]\npath = {json.dumps(os.__file__)}\n[optimizer]\nwhiten = false", {}
    sized = f'preset = "{args.preset}"' + "\nlayers = 3" * (args.preset == "tiny")
    for name, shape in (("empty", 'preset = "tiny"\nlayers = 3'), ("sized", sized)):
        pace = {"round_seconds": 60, "grace_seconds": 20, "min_peers": 4}
        host = swarm.host(
            run_file(3, f"{shape}\n{data}", stages=3, token_cap=64, **pace), name=name, prepare=without_seeds
        )
        address = host.wait_for("listening", timeout=HOUR)["address"]
        peers = [swarm.peer(f"{name}-whole", address), *stage_peers(swarm, name, address, STAGES)]
        received = [peer.wait_for("round", round=1, timeout=HOUR)["received"] for peer in peers]
        for peer in peers:
            peer.wait_for("round", round=2, timeout=HOUR)
        peaks[name] = [peak_bytes(peer) for peer in peers]
        for process in (host, *peers):
            process.kill()
    memory = [full - empty for empty, full in zip(*peaks.values(), strict=True)]
    print(f"whole model: {memory[0] / 1e6:,.0f} MB of memory, {received[0] / 1e6:,.0f} MB downloaded")
    for stage in STAGES:
        shares = memory[stage] / memory[0], received[stage] / received[0]
        print("stage {}: {:.0%} of the memory, {:.0%} of the download".format(stage, *shares))


def links(swarm, args):
    text = run_file(10**6, 'preset = "tiny"\nlayers = 3', stages=3, token_cap=8_192, round_seconds=4)
    for way, flags in (("stages", [("--stage", one) for one in STAGES]), ("streaming", [("--stream",)] * 3)):
        with netns.Internet() as net:
            host = swarm.host(text, name=way, namespace=net.public_host())
            places = [net.public_host() for _ in flags]
            peers = [
                swarm.peer(f"{way}-{at}", host.address, *flags[at], namespace=where)
                for at, where in enumerate(places)
            ]
            host.wait_for_round(2)
            for megabits in args.megabits:
                for where in places:
                    net.shape(where, megabits * 1e6 / 8, megabits * 1e6 / 8)
                first, started = host.wait_for_round(host.round + 2), time.monotonic()
                time.sleep(args.seconds)
                last = host.wait_for_round(host.round + 1)
                speed = (last["tokens"] - first["tokens"]) / (time.monotonic() - started)
                print(f"{way} at {megabits:g} Mbit/s: {speed:,.0f} tokens a second", flush=True)
            for process in (host, *peers):
                process.kill()


def main():
    parts = {"loss": loss, "size": size, "links": links}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rounds", type=int, default=400, help="for loss")
    parser.add_argument("--round-seconds", type=int, default=20, help="for loss")
    parser.add_argument("--preset", default="llama-150m", help="for size")
    parser.add_argument("--megabits", type=float, nargs="+", default=[100, 30, 10, 3], help="for links")
    parser.add_argument("--seconds", type=float, default=15, help="at each of those")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
        for part in args.parts:
            parts[part](swarm, args)


if __name__ == "__main__":
    main()
