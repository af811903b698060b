"""The main job, with real processes and sockets."""

import json
import os
import shutil
import signal
import statistics
from contextlib import closing
from pathlib import Path

import psutil
import torch

from distro_swarm.node.replay import open_newest
from distro_swarm.store.home import Home
from tests import faults
from tests.harness import BOOTSTRAP, PEER, agreed_round, small_run, until


def test_unlike_peers_and_a_late_one_end_identical_and_export_to_transformers(swarm, tmp_path):
    texts = tmp_path / "texts"
    texts.mkdir()
    for source in Path(json.__file__).parent.glob("*.py"):
        shutil.copy(source, texts / f"{source.stem}.txt")
    run_file = tmp_path / "run.toml"
    swarm.command("init", run_file, "--preset", "tiny", "--data", texts, "--rounds", 36, module=BOOTSTRAP)
    with run_file.open("a") as file:
        file.write("min_peers = 3\ncheckpoint_every = 8\nstaleness = 4\ntoken_cap = 128\n")
    host = swarm.host(run_file, prepare=faults.without_origins)
    peers = [
        swarm.peer("plain", host.address, prepare=faults.paced),
        swarm.peer("no-simd", host.address, env={"ATEN_CPU_CAPABILITY": "default"}),
        swarm.peer("threads", host.address, "--threads", 2),
    ]
    peers[0].wait_for_round(15)
    peers.append(late := swarm.peer("late", peers[1].address))

    states = {peer.finish() for peer in peers}

    assert len(states) == 1
    assert min(late.chain()) > 8, "a late peer starts from a checkpoint"
    assert host.wait_for("finished") == {"event": "finished", "round": 36, "state": None}
    assert host.status is None
    chain = peers[0].chain()
    assert {number: done["seal"] for number, done in host.chain().items()} == {
        n: d["seal"] for n, d in chain.items()
    }
    assert chain[36]["state"] in states and chain[36]["sent"] > 0 < chain[36]["received"]
    assert {peer.peer_id for peer in peers[:3]} <= {
        one for done in chain.values() for one in done["contributors"]
    }
    assert peers[0].events("held_out")[-1]["loss"] < 0.7 * chain[1]["loss"]

    for node in (host, late):
        verified = swarm.command("verify", "--home", node.home, "--json").wait_for("verified")
        assert (verified["state"] in states, verified["round"], verified["disagreeing"]) == (True, 36, [])
        assert (verified["start"] == 0) == (node is host)

    swarm.command("export", tmp_path / "model", "--home", late.home)
    from transformers import AutoModelForCausalLM

    tokens = torch.tensor([list(b"def decode(self, text):")])
    learner, _ = open_newest(peers[0].home)
    with torch.no_grad():
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens).logits
        torch.testing.assert_close(exported, learner.objective.logits(tokens), atol=1e-4, rtol=1e-4)


def test_peers_finish_after_the_bootstrap_is_killed(swarm):
    host = swarm.host(small_run(50, min_peers=3))
    peers = [swarm.peer(f"peer{number}", host.address, prepare=faults.paced) for number in range(3)]
    host.wait_for_round(10)
    host.kill()

    assert len({peer.finish() for peer in peers}) == 1
    assert host.round < 50 == peers[0].round


def test_peers_find_each_other_through_the_dht_alone(swarm):
    host = swarm.host(small_run(10, min_peers=9), prepare=faults.no_peer_exchange)
    first, second = (swarm.peer(name, host.address, prepare=faults.no_peer_exchange) for name in "ab")

    linked = first.wait_for("neighbours", lambda event: second.peer_id in event["peers"])

    assert set(linked["peers"]) == {host.peer_id, second.peer_id}


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_process_outlives_ctrl_c_or_a_kill(swarm):
    host = swarm.host(small_run(10**6))
    peers = [swarm.peer(name, host.address, prepare=faults.paced) for name in ("interrupted", "killed")]
    agreed_round(peers)
    everything = [process for node in (host, *peers) for process in node.family()]
    assert len(everything) == 6

    os.killpg(peers[0].pid, signal.SIGINT)
    os.kill(peers[1].pid, signal.SIGKILL)
    os.kill(host.pid, signal.SIGTERM)

    assert (peers[0].wait(), host.wait(), peers[0].stderr, host.stderr) == (0, 0, "", "")
    until(lambda: all(map(_is_gone, everything)), "the daemons to end")


def test_the_demo_reports_its_result(swarm):
    demo = swarm.command("demo", "--peers", 2, "--rounds", 6)

    for phrase in ("Held-out loss", "× smaller", "all 2 match, bit for bit", "The model writes:"):
        assert phrase in demo.stdout


def test_ctrl_c_ends_the_demo_and_its_nodes(swarm):
    demo = swarm.start(PEER, "demo", "--peers", 1, "--json")
    demo.wait_for("joined")
    everything = demo.family()

    os.kill(demo.pid, signal.SIGINT)

    assert (demo.wait(), demo.stderr) == (0, "")
    until(lambda: all(map(_is_gone, everything)), "the demo's nodes to end")


def test_updates_shrink_in_a_larger_swarm_and_every_node_has_the_same_weights(swarm):
    host = swarm.host(small_run(24, min_peers=3, round_payloads=1, checkpoint_every=8))
    peers = [swarm.peer(name, host.address, prepare=faults.paced) for name in "abc"]

    (state,) = {peer.finish() for peer in peers}

    host.wait_for("finished")
    whole, chain = host.wait_for("joined")["payload_bytes"], peers[0].chain()
    with closing(Home(peers[0].home)) as home:
        sizes = [update.size for round_ in range(8, 24) for update in home.log.read(round_)[1]]
    assert 0.75 * whole < 3 * statistics.median(sizes) <= whole
    assert chain[24]["loss"] < 0.8 * chain[1]["loss"]
    verified = swarm.command("verify", "--home", host.home, "--json").wait_for("verified")
    assert (verified["state"], verified["disagreeing"]) == (state, [])
    assert not host.events("notice", kind="repairing")
