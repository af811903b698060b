"""Several processes as one peer."""

import signal
from itertools import pairwise

import pytest

from distro_swarm.protocol.address import Endpoint
from distro_swarm.transport.listen import claim_port
from tests.harness import PEER, agreed_round, small_run


def test_a_two_rank_peer_matches_a_plain_one_and_losing_a_rank_hurts_only_itself(swarm):
    address = swarm.host(small_run(10**6, token_cap=96, min_peers=2, audits=True)).address
    plain, sharded = swarm.peer("plain", address), swarm.peer("sharded", address, "--device", "cpu,cpu")
    agreed_round([plain, sharded], after=10)
    assert max(event["tokens"] for event in sharded.events("published")) == 96
    # On a busy machine, only the first round waits for both peers' whole batches.
    totals = [0, *(done["tokens"] for done in plain.chain().values())]
    assert max(after - before for before, after in pairwise(totals)) >= 2 * 96, (
        "its receipts cover both ranks"
    )
    assert sharded.events("held_out")[0]["loss"] == pytest.approx(plain.events("held_out")[0]["loss"], 1e-4)

    (follower,) = [one for one in sharded.family() if "distro_swarm.train.compute.rank_main" in one.cmdline()]
    follower.send_signal(signal.SIGKILL)

    assert "ranks has failed" in sharded.refusal()
    plain.wait_for_round(plain.round + 5)


def test_under_torchrun_the_first_rank_is_the_node(swarm, tmp_path):
    address = swarm.host(small_run(12, min_peers=2)).address
    master = claim_port(Endpoint("127.0.0.1", 0), "--listen")
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={master.port}", "-m", PEER]
    join = ["join", address, "--device", "cpu", "--home", tmp_path / "ranks", "--json", "--no-port-map"]
    sharded = swarm.start("torch.distributed.run", *launch, *join, env={"GLOO_SOCKET_IFNAME": "lo"})

    assert swarm.peer("plain", address).finish() == sharded.finish()
    assert sharded.events("landed")
