"""Deaths, restarts and faulty machines, with real processes."""

import os
import random
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from functools import partial

import pytest

from distro_swarm.protocol.address import Endpoint
from distro_swarm.protocol.identity import Identity
from distro_swarm.train.replica import Replica
from distro_swarm.transport.listen import claim_port
from tests import faults
from tests.harness import PEER, agreed_round, small_run, until

ENDLESS = 10**6


def paced_peers(swarm, address, names):
    return [swarm.peer(name, address, prepare=faults.paced) for name in names]


@pytest.fixture
def port():
    claimed = claim_port(Endpoint("127.0.0.1", 0), "--listen")
    yield claimed.port


def test_one_survivor_goes_on_and_a_newcomer_joins_through_it(swarm):
    host = swarm.host(small_run(ENDLESS))
    survivor, *doomed = paced_peers(swarm, host.address, "abcd")
    together = agreed_round([survivor, *doomed], after=20)

    for node in (host, *doomed):
        node.signal(signal.SIGKILL)
    alone = survivor.wait_for("round", lambda done: done["round"] > together, contributors=[survivor.peer_id])
    survivor.wait_for_round(alone["round"] + 20)
    [newcomer] = paced_peers(swarm, survivor.address, ["newcomer"])

    assert agreed_round([survivor, newcomer]) > alone["round"]


def test_a_run_outlives_its_trainers_and_its_first_bootstrap(swarm):
    first = swarm.host(small_run(ENDLESS, checkpoint_every=10), prepare=faults.without_origins)
    second = swarm.host(None, "--join", first.address, name="second")
    [old] = paced_peers(swarm, first.address, ["old"])
    second.wait_for_round(45)
    old.kill()
    first.kill()
    last = second.round

    [new] = paced_peers(swarm, second.address, ["new"])
    new.wait_for_round(last + 5)

    assert min(new.chain()) > 10, "the second bootstrap archived a checkpoint"
    assert new.chain()[last]["seal"] == second.chain()[last]["seal"]
    shared = max(new.chain().keys() & old.chain().keys() & set(range(last + 1)))
    assert new.chain()[shared]["state"] == old.chain()[shared]["state"]


def note_momentum(path):
    original = Replica.load_momentum

    def load(replica, source):
        original(replica, source)
        path.write_text(str(replica.compressor.state_dict()["momentum"].abs().max().item()))

    Replica.load_momentum = load


def test_a_killed_peer_returns_as_itself_with_its_momentum_and_without_the_bootstrap(swarm, tmp_path):
    host = swarm.host(small_run(ENDLESS, checkpoint_every=3))
    steady, victim = paced_peers(swarm, host.address, ["steady", "victim"])
    agreed_round([steady, victim])
    until((victim.home / "momentum.safetensors").exists, "the momentum to be saved")
    identity, moments = victim.peer_id, random.Random(0)
    host.kill()

    for _ in range(4):
        victim.kill()
        victim = swarm.peer("victim", prepare=partial(note_momentum, tmp_path / "momentum"))
        victim.wait_for("joined")
        time.sleep(moments.uniform(0, 1.5))

    assert agreed_round([steady, victim], after=steady.round)
    assert victim.peer_id == identity
    assert float((tmp_path / "momentum").read_text()) > 0
    assert swarm.command("verify", "--home", victim.home, "--json").wait_for("verified")["disagreeing"] == []


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "peer").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_is_explained_and_loses_nothing(small_disk, swarm):
    host = swarm.host(small_run(ENDLESS, checkpoint_every=5))
    steady, peer = paced_peers(swarm, host.address, ["steady", "peer"])
    agreed_round([steady, peer])

    def fill():
        with suppress(OSError), (small_disk / "filler").open("ab", buffering=0) as filler:
            for _ in range(10_000):
                filler.write(bytes(4096))
        return peer.status is not None

    until(fill, "the peer to notice")
    assert "disk is full" in peer.refusal()
    (small_disk / "filler").unlink()

    [again] = paced_peers(swarm, host.address, ["peer"])
    assert agreed_round([steady, again], after=steady.round)
    assert again.peer_id == peer.peer_id


def test_a_download_resumes_after_its_source_and_the_joiner_both_die(swarm, tmp_path):
    text = small_run(ENDLESS, checkpoint_every=5, staleness=4).replace(
        "feed_forward = 64", "feed_forward = 4096"
    )
    slow = {name: partial(faults.slow_upload, 300_000, tmp_path / f"{name}.sent") for name in "ab"}
    host = swarm.host(text.replace("compression = 100", "compression = 1000"), prepare=faults.without_origins)
    sources = [
        swarm.peer(name, host.address, prepare=partial(faults.together, faults.paced, slow[name]))
        for name in "ab"
    ]
    agreed_round(sources, after=10)
    host.kill()

    def sent(name):
        return sum(map(int, (tmp_path / f"{name}.sent").read_text().split()))

    before = {name: sent(name) for name in "ab"}
    joiner = swarm.peer("joiner", sources[0].address)
    bar = joiner.wait_for(
        "progress", lambda bar: "weights" in bar["label"] and 3 * bar["done"] > bar["total"]
    )
    joiner.kill()
    assert all(sent(name) - before[name] > 250_000 for name in "ab"), "both sources served chunks"
    sources[0].kill()
    restarted_at = sources[1].round
    joiner = swarm.peer("joiner", sources[0].address)

    assert agreed_round([sources[1], joiner])
    assert joiner.wait_for("progress", label=bar["label"])["done"] >= bar["done"]
    assert min(joiner.chain()) <= restarted_at, "it kept the checkpoint that it had begun"


def test_a_corrupt_replica_repairs_itself(swarm):
    host = swarm.host(small_run(ENDLESS, min_peers=3, checkpoint_every=10))
    healthy = paced_peers(swarm, host.address, "ab")
    faulty = swarm.peer("faulty", host.address, prepare=partial(faults.flipped_bit, 10))

    faulty.wait_for("notice", kind="repaired")

    assert agreed_round([*healthy, faulty], after=faulty.round)
    assert (
        len({done["state"] for done in faulty.events("round", round=10)} - {healthy[0].chain()[10]["state"]})
        == 1
    )


def test_a_peer_waits_for_a_late_bootstrap_and_both_survive_their_daemons(swarm, tmp_path, port):
    identity = Identity()
    (tmp_path / "host").mkdir()
    (tmp_path / "host" / "identity.key").write_bytes(identity.encode())
    [peer] = paced_peers(swarm, f"/ip4/127.0.0.1/tcp/{port}/p2p/{identity.peer_id}", ["peer"])
    assert "nothing is listening" in peer.wait_for("notice", kind="unreachable")["message"]
    host = swarm.host(small_run(ENDLESS), "--listen", f"127.0.0.1:{port}")
    host.wait_for_round(3)

    for node in (host, peer):
        os.kill(node.family()[1].pid, signal.SIGKILL)
        node.wait_for("notice", kind="daemon_restarted")
        later = peer.round + 10
        assert host.wait_for_round(later)["round"] >= later
        assert node.stderr == ""


def test_wrong_clocks_a_small_gpu_and_infinite_losses_stop_nobody(swarm):
    host = swarm.host(small_run(40, min_peers=3, token_cap=128), prepare=partial(faults.wrong_clock, 90, 1e9))
    jumpy = swarm.peer("jumpy", host.address, prepare=partial(faults.wrong_clock, -90, 0.7))
    small = swarm.peer("small", host.address, prepare=partial(faults.failing_batches, 1, ()))
    unstable = swarm.peer("unstable", host.address, prepare=partial(faults.failing_batches, 99, {3, 4, 9}))

    assert len({peer.finish() for peer in (jumpy, small, unstable)}) == 1
    assert unstable.events("notice", kind="non_finite")
    assert max(update["tokens"] for update in small.events("published")) == 128
    assert all(len(peer.events("landed")) > 10 for peer in (jumpy, small, unstable))
    assert jumpy.chain()[40]["loss"] < jumpy.chain()[1]["loss"]


def test_ipv6_names_and_announced_addresses(swarm, port):
    host = swarm.host(small_run(ENDLESS), "--listen", f"127.0.0.1:{port}", "--announce", f"localhost:{port}")
    assert host.address.startswith(f"/dns/localhost/tcp/{port}/")
    first = swarm.peer("first", host.address, "--listen", "[::1]:0", prepare=faults.paced)
    assert first.address.startswith("/ip6/::1/")
    [second] = paced_peers(swarm, first.address, ["second"])

    assert agreed_round([first, second])


def test_verify_finds_a_changed_payload(swarm):
    host = swarm.host(small_run(6))
    (peer := swarm.peer("peer", host.address)).finish()
    with closing(sqlite3.connect(peer.home / "log.db")) as log, log:
        log.execute("UPDATE pieces SET body = zeroblob(length(body)) WHERE rowid = 2")

    assert "damaged" in swarm.start(PEER, "verify", "--home", peer.home).refusal()
