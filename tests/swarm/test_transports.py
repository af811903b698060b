"""Both transports, alone and in one swarm."""

from pathlib import Path

import pytest

from tests.harness import agreed_round, small_run

ROOT = {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.mark.parametrize("transport", ["hivemind", "libp2p"])
def test_a_transport_keeps_the_contract(swarm, transport):
    assert len(swarm.command(transport, module="tests.net.transport_suite", env=ROOT).stdout.split()) == 5


def test_a_mixed_swarm_ends_with_identical_weights(swarm):
    host = swarm.host(small_run(24, min_peers=2))
    mirror = swarm.host(None, "--join", host.address, "--transport", "libp2p", name="mirror", env={})
    mirror.wait_for("joined")
    assert "libtorch" not in Path(f"/proc/{mirror.pid}/maps").read_text(), "until it has rounds to replay"
    peers = [
        swarm.peer("go", mirror.address),
        swarm.peer("python", host.address, "--transport", "LibP2P", env={}),
    ]

    agreed_round(peers)
    assert len({peer.finish() for peer in peers}) == 1
    assert mirror.wait_for_round(24)["seal"] == peers[0].chain()[24]["seal"]
