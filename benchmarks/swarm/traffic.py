"""What a trainer sends and receives beside its updates, with a hub and two late joins. Then the hub dies."""

import argparse
import json
import os
import tempfile
from contextlib import closing

from distro_swarm.store.home import Home
from tests.harness import Swarm, agreed_round

RUN = (
    f"[run]\nrounds = 100_000\n[data]\npath = {json.dumps(os.__file__)}\n[optimizer]\ncompression = 16\n"
    '[model]\npreset = "tiny"\nlayers = 1\nwidth = 128\nfeed_forward = 96\ncontext = 8\n'
    "[swarm]\ntoken_cap = 8\nround_seconds = 2\ngrace_seconds = 2\nmin_peers = 2\ncheckpoint_every = 20\n"
)


def measure(swarm, rounds):
    """By peer: upload ÷ own updates, and download (less the data and one checkpoint) ÷ the others'."""
    host = swarm.host(RUN)
    peers = [swarm.peer(name, host.address) for name in "ab"]
    for name, third, through in (("c", 1, host), ("d", 2, peers[0])):
        host.wait_for_round(third * rounds // 3)
        peers.append(swarm.peer(name, through.address))
    peers[-1].wait_for("published")
    agreed_round(peers, after=max(rounds, host.round + rounds // 4))
    ends = [peer.events("round")[-1] for peer in peers]
    with closing(Home(host.home, writing=False)) as home:
        manifest, newest = home.manifest, home.log.checkpoints()[-1].checkpoint
    host.kill()
    agreed_round([*peers, swarm.peer("e", peers[1].address)], after=ends[0]["round"] + 5)

    payload, ratios = manifest.payload_bytes, {}
    once = 4 * manifest.parameters + manifest.asset_bytes + manifest.shard_bytes
    assert payload >= 20_000 and newest.round >= rounds - 20
    for peer, end in zip(peers, ends, strict=True):
        until_then = peer.events()[: peer.events().index(end)]
        own = sum(event["event"] == "published" for event in until_then)
        first = next(event for event in until_then if event["event"] == "round")
        others = end["updates"] - first["updates"] + len(first["contributors"]) - own
        ratios[peer.home.name] = end["sent"] / (own * payload), (end["received"] - once) / (others * payload)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, Swarm(folder) as swarm:
        for name, (sent, received) in measure(swarm, rounds).items():
            print(f"{name} sent {sent:.3f} of its updates, and received {received:.3f} of the others'.")


if __name__ == "__main__":
    main()
