"""Partitions and home routers, in network namespaces."""

import socket
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from benchmarks.swarm import relay
from distro_swarm.protocol.address import decode_address
from distro_swarm.protocol.identity import Identity
from tests import faults, netns
from tests.harness import agreed_round, small_run, until

ENDLESS = 10**6


@pytest.fixture
def internet():
    if reason := netns.why_unavailable():
        pytest.skip(reason)
    with netns.Internet() as made:
        yield made


def take_every_free_port(namespace, sockets):
    """As other programs would: by listening on any port, and by connecting from any."""
    taken = []
    with netns.entered(namespace), suppress(OSError):
        server = sockets.enter_context(socket.create_server(("127.0.0.1", 4000), backlog=100))
        for _ in range(50):
            taken.append(sockets.enter_context(socket.create_server(("127.0.0.1", 0))))
    with netns.entered(namespace), suppress(OSError):
        for _ in range(50):
            taken.append(sockets.enter_context(socket.create_connection(server.getsockname())))
    return {one.getsockname()[1] for one in taken}


def test_a_waiting_peer_keeps_its_port_from_other_programs(internet, swarm, tmp_path):
    place, identity = internet.public_host(), Identity()
    internet.inside(place, "sh", "-c", "echo 40000 40019 > /proc/sys/net/ipv4/ip_local_port_range")
    (tmp_path / "host").mkdir()
    (tmp_path / "host" / "identity.key").write_bytes(identity.encode())
    peer = swarm.peer("peer", f"/ip4/127.0.0.1/tcp/5000/p2p/{identity.peer_id}", namespace=place)
    peer.wait_for("notice", kind="unreachable")

    with ExitStack() as sockets:
        taken = take_every_free_port(place, sockets)
    swarm.host(small_run(2), "--listen", "127.0.0.1:5000", namespace=place)

    assert len(taken) >= 18 and decode_address(peer.address).endpoint.port not in taken
    assert peer.finish()


def test_splits_heal_into_one_chain(internet, swarm):
    host = swarm.host(small_run(ENDLESS), namespace=(at_host := internet.public_host()))
    places = [internet.public_host() for _ in range(4)]
    peers = [
        swarm.peer(f"peer{n}", host.address, namespace=place, prepare=partial(faults.paced, 0.25))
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


def test_a_checkpoint_crosses_the_relay_between_two_homes(internet, swarm):
    start = relay.Start(internet, swarm, round_seconds=0.1)
    start.join_through(start.peers[0], "symmetric")

    cone, symmetric = start.peers
    assert symmetric.chain()[symmetric.round]["received"] > start.checkpoint_bytes > 1_000_000
    assert cone.wait_for("neighbours", lambda linked: symmetric.peer_id in linked["peers"])
    assert until(lambda: "p2p-circuit" in relay.advertised(symmetric), "the joiner's own relay address")

    cone.kill()
    back = swarm.peer("cone", namespace=internet.home_host(), prepare=faults.paced)  # given no address
    assert until(lambda: "p2p-circuit" in relay.advertised(back), "a relay among the nodes it remembers")
