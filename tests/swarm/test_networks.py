"""Partitions and home routers, in network namespaces."""

import re

import pytest

from tests import faults, netns
from tests.harness import agreed_round, small_run, until

ENDLESS = 10**6


@pytest.fixture
def internet():
    if reason := netns.why_unavailable():
        pytest.skip(reason)
    with netns.Internet() as made:
        yield made


def test_splits_heal_into_one_chain(internet, swarm):
    host = swarm.host(small_run(ENDLESS), namespace=(at_host := internet.public_host()))
    places = [internet.public_host() for _ in range(4)]
    peers = [
        swarm.peer(f"peer{n}", host.address, namespace=place, prepare=faults.paced)
        for n, place in enumerate(places)
    ]
    healed = agreed_round(peers)

    for cut in (2, 3):
        internet.split([at_host, *places[cut:]], places[:cut])
        split_at = max(peer.round for peer in peers)
        apart = max(agreed_round(side, after=split_at + 20) for side in (peers[:cut], peers[cut:]))
        if cut == 3:  # long enough for the links to be given up, so that the sides must find each other anew
            until(lambda: peers[3].events("neighbours")[-1]["peers"] == [host.peer_id], "the links to drop")
        assert len({peer.wait_for_round(apart)["seal"] for peer in (peers[0], peers[3])}) == 2
        internet.heal([at_host, *places])
        healed = agreed_round(peers, after=max(peer.round for peer in peers))

    host.wait_for("round", seal=peers[0].chain()[healed]["seal"])
    assert peers[3].events("reorg")


def test_peers_behind_routers_train_and_reach_each_other(internet, swarm):
    at_host = internet.home_host(forwarded_port=31337)
    host = swarm.host(
        small_run(ENDLESS), "--announce", f"{internet.addresses[at_host]}:31337", namespace=at_host
    )
    assert internet.addresses[at_host] in host.address
    peers = [
        swarm.peer(
            name,
            host.address,
            namespace=internet.home_host(symmetric=name == "symmetric"),
            prepare=faults.paced,
        )
        for name in ("cone", "symmetric")
    ]
    assert agreed_round(peers)
    peers[0].wait_for("neighbours", lambda linked: peers[1].peer_id in linked["peers"])

    relayed = until(lambda: re.search(r"/ip4/[\w./]+/p2p-circuit/p2p/\w+", peers[1].stdout), "a relay")[0]
    newcomer = swarm.peer("newcomer", relayed, namespace=internet.home_host(), prepare=faults.paced)
    assert agreed_round([*peers, newcomer])
