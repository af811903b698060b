"""A made-up next release, with added fields and a message, beside today's code and release 0.1."""

import sqlite3
from contextlib import closing
from functools import partial

import msgpack
import pytest

from tests.compatibility import next_version
from tests.compatibility.sources import assert_all_were_linked, assert_nobody_was_banned
from tests.harness import BOOTSTRAP, PEER, agreed_round, small_run


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    next_version.write(folder := tmp_path_factory.mktemp("next"))
    return partial(next_version.use, folder)


def received(node):
    return {line.split()[1] for line in node.stderr.splitlines() if line.startswith("received ")}


def test_three_releases_train_one_run_and_each_gets_what_it_can_read(swarm, released, later):
    founder = swarm.host(small_run(10**6), prepare=released)
    founder.wait_for("joined")
    founder.kill()
    host = swarm.host(None, prepare=later)
    peers = [
        swarm.peer(name, host.address, prepare=prepare)
        for name, prepare in {"old": released, "today": next_version.use, "next": later}.items()
    ]

    agreed_round(peers)
    swarm.command("end", "--home", host.home, module=BOOTSTRAP)

    assert len({peer.finish() for peer in peers}) == 1
    assert [received(node) for node in (*peers[1:], host)] == [{"Unknown"}, *[{"Head", "MadeUp"}] * 2]
    assert_all_were_linked([host, *peers])
    assert_nobody_was_banned(swarm)


def test_a_run_with_a_new_rule_uses_new_fields_and_tells_older_peers_what_they_need(swarm, released, later):
    host = swarm.host(small_run(5, made_up=1), prepare=later)
    peer = swarm.peer("next", host.address, prepare=later)
    too_old = [swarm.peer("old", host.address, prepare=released), swarm.peer("today", host.address)]

    peer.finish()
    too_old.append(swarm.start(PEER, "verify", "--home", peer.home))

    for process in too_old:
        assert str(next_version.NEXT) in process.refusal()
    with closing(sqlite3.connect(host.home / "log.db")) as log:
        assert {msgpack.unpackb(body)[-1] for (body,) in log.execute("SELECT body FROM updates")} == {3}
