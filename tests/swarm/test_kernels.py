from tests.devices import HAS_GPU
from tests.harness import small_run


def test_a_peer_on_the_triton_kernels_ends_with_a_cpu_peers_weights(swarm):
    host = swarm.host(small_run(4, min_peers=2, round_seconds=20, grace_seconds=10, patience_seconds=40))
    device = ["--device", "cuda" if HAS_GPU else "cpu"]
    unset = {"TRITON_INTERPRET": "0"}  # the flag alone must be enough
    peers = [
        swarm.peer("triton", host.address, *device, "--kernels", "triton", env=unset),
        swarm.peer("cpu", host.address),
    ]

    first, second = (peer.wait_for("round", round=4) for peer in peers)

    assert [node.wait_for("joined")["kernels"] for node in (*peers, host)] == ["triton", "plain", None]
    assert first["state"] == second["state"] and first["loss"] < peers[0].chain()[1]["loss"]
    assert all(peer.events("landed") and not peer.events("notice", kind="kernels") for peer in peers)
