"""Each mistake gets a short message with its remedy, and loses nothing."""

import socket

import pytest

from distro_swarm.protocol.address import Endpoint
from distro_swarm.protocol.identity import Identity
from distro_swarm.transport.listen import claim_port
from tests import faults
from tests.harness import BOOTSTRAP, Swarm, small_run

STRANGER = Identity().peer_id


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("host")) as swarm:
        yield swarm.host(small_run(10, min_peers=9))


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        yield server


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[run\n", "not valid TOML"),
        ('[model]\npreset = "tinny"', "Did you mean tiny?"),
        ('[model]\npreset = "tiny"\n[data]\npath = "nowhere"', "nowhere"),
        ('[model]\npreset = "tiny"\n[data]\npath = "empty.txt"', "empty.txt"),
    ],
)
def test_a_bad_run_file(swarm, tmp_path, text, expected):
    (tmp_path / "empty.txt").touch()
    assert expected in swarm.host(text).refusal()


def test_a_malformed_address(swarm):
    assert "/p2p/" in swarm.peer("peer", "example.org:31337").refusal()


def test_an_address_where_nothing_listens(swarm):
    unused = claim_port(Endpoint("127.0.0.1", 0), "--listen")
    peer = swarm.peer("peer", f"{unused.multiaddr}/p2p/{STRANGER}", "--wait", 1)
    assert f"nothing is listening at 127.0.0.1:{unused.port}" in peer.refusal()
    assert "host is running" in peer.wait_for("error")["remedy"]


def test_an_address_with_another_nodes_id(swarm, host):
    peer = swarm.peer("peer", host.address.replace(host.peer_id, STRANGER), "--wait", 0)
    assert "another peer id" in peer.refusal()


def test_a_busy_port(swarm, listener):
    message = swarm.host(small_run(10), "--listen", f"127.0.0.1:{listener.getsockname()[1]}").refusal()
    assert "using that port" in message and "--listen" in message


def test_an_absent_device(swarm, host):
    assert "GPU" in swarm.peer("peer", host.address, "--device", "cuda:99").refusal()


def test_a_pasted_address_works_and_its_home_admits_no_second_process(swarm, host):
    pasted = f' "{host.address[:40]}\r\n  {host.address[40:]}" '.replace("/ip4/", "/ip/")
    first = swarm.peer("peer", pasted)
    first.wait_for("joined")

    assert f"process {first.pid}" in swarm.peer("peer", host.address).refusal()
    assert first.status is None


def test_a_home_of_another_run_is_left_alone(swarm, host):
    other = swarm.host(small_run(10, min_peers=9), name="other")
    peer = swarm.peer("peer", other.address)
    run = peer.wait_for("joined")["run"]
    peer.kill()

    assert "belongs to the run 'other'" in swarm.peer("peer", host.address).refusal()
    assert swarm.peer("peer", other.address).wait_for("joined")["run"] == run


def test_a_changed_run_file_does_not_replace_a_hosted_run(swarm):
    first = swarm.host(small_run(10))
    run = first.wait_for("joined")["run"]
    first.kill()

    assert "--home" in swarm.host(small_run(11)).refusal()
    assert swarm.host("# a comment\n" + small_run(10)).wait_for("joined")["run"] == run


def test_an_incompatible_release(swarm, host):
    message = swarm.peer("peer", host.address, prepare=faults.other_version).refusal()
    assert "incompatible release" in message and "same release" in message
    assert host.status is None


@pytest.mark.parametrize("command", ["export", "verify"])
def test_a_home_without_a_run(swarm, tmp_path, command):
    arguments = [command, *([tmp_path / "out"] if command == "export" else []), "--home", tmp_path / "none"]
    assert "holds no run" in swarm.start("distro_peer.main", *arguments).refusal()


def test_a_home_that_is_a_file(swarm, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "--home" in swarm.start(BOOTSTRAP, "host", "--home", tmp_path / "file").refusal()
    assert (tmp_path / "file").read_text() == "mine"
