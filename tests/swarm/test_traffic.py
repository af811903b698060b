"""With a hub, a trainer's link carries little but updates. Without it, the run goes on."""

import json
import os
from contextlib import closing

from distro_swarm.store.home import Home
from tests.harness import Swarm, agreed_round

ROUNDS = 300
RUN = (
    f"[run]\nrounds = 100_000\n[data]\npath = {json.dumps(os.__file__)}\n[optimizer]\ncompression = 16\n"
    '[model]\npreset = "tiny"\nlayers = 1\nwidth = 128\nfeed_forward = 96\ncontext = 8\n'
    "[swarm]\ntoken_cap = 8\nround_seconds = 2\ngrace_seconds = 2\nmin_peers = 2\ncheckpoint_every = 20\n"
)


def test_only_updates_cross_a_home_link(tmp_path):
    with Swarm(tmp_path) as swarm:
        host = swarm.host(RUN)
        peers = [swarm.peer(name, host.address) for name in "ab"]
        for name, round_, through in (("c", 100, host), ("d", 200, peers[0])):
            host.wait_for_round(round_)
            peers.append(swarm.peer(name, through.address))
        agreed_round(peers, after=ROUNDS)
        ends = [peer.events("round")[-1] for peer in peers]
        with closing(Home(host.home, writing=False)) as home:
            manifest, newest = home.manifest, home.log.checkpoints()[-1].checkpoint
        host.kill()
        agreed_round([*peers, swarm.peer("e", peers[1].address)], after=ends[0]["round"] + 10)

    payload, once = (
        manifest.payload_bytes,
        4 * manifest.parameters + manifest.asset_bytes + manifest.shard_bytes,
    )
    assert payload >= 20_000 and newest.round >= ROUNDS - 20
    for peer, end in zip(peers, ends, strict=True):
        until_then = peer.events()[: peer.events().index(end)]
        own = sum(event["event"] == "published" for event in until_then)
        first = next(event for event in until_then if event["event"] == "round")
        others = end["updates"] - first["updates"] + len(first["contributors"]) - own
        sent, received = end["sent"] / (own * payload), (end["received"] - once) / (others * payload)
        print(f"{peer.name}: sent {sent:.3f} of its updates, and received {received:.3f} of the others'")
        assert sent <= 1.3 and received <= 1.15
