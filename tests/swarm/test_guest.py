"""A peer that fits its owner's machine, and the commands that look before joining."""

from datetime import datetime

import pytest

from tests import faults
from tests.harness import PEER, Swarm, agreed_round, small_run, until

NASTY = "<b>\"'\x1b[31m"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("running")) as swarm:
        host = swarm.host(small_run(10**6))
        yield host, swarm.peer("steady", host.address, "--name", NASTY, prepare=faults.paced)


def test_the_pause_file_frees_the_machine_and_resuming_catches_up(swarm, running):
    host, steady = running
    peer = swarm.peer("peer", host.address, prepare=faults.paced)
    agreed_round([steady, peer])

    (peer.home / "pause").touch()
    assert "pause exists" in peer.wait_for("notice", kind="paused")["message"]
    published = len(peer.events("published"))
    steady.wait_for_round(steady.round + 15)
    assert (len(peer.family()), len(peer.events("published"))) == (1, published)
    (peer.home / "pause").unlink()

    assert agreed_round([steady, peer], after=steady.round)
    kinds = [event["event"] for event in peer.events()]
    assert kinds.index("needs") < kinds.index("round")


def test_hours_and_a_command_hold_a_peer_back(swarm, running):
    later = (datetime.now().hour + 3) % 24
    for name, flags, reason in [
        ("night", ["--hours", f"{later}:00-{later}:30"], "works only"),
        ("solar", ["--train-if", "exit 3"], "exited with 3"),
    ]:
        peer = swarm.peer(name, running[0].address, *flags)
        assert reason in peer.wait_for("notice", kind="paused")["message"]
        assert not peer.events("listening")
    assert "cannot run" in swarm.peer("typo", running[0].address, "--train-if", "/no/such/program").refusal()


@pytest.mark.parametrize("flag", ["--max-memory", "--max-disk"])
def test_a_run_that_cannot_fit_is_refused_before_any_download(swarm, running, flag):
    peer = swarm.peer("peer", running[0].address, flag, "2MB")
    assert f"{flag} allows" in peer.refusal()
    assert not (peer.home / "blobs").exists()


def test_status_shows_the_run_and_keeps_names_as_text(swarm, running):
    host, steady = running
    steady.wait_for_round(2)

    text = until(
        lambda: "tokens/s" in (out := swarm.command("status", host.address).stdout) and out, "a speed"
    )
    status = swarm.command("status", host.address, "--json").wait_for("status")

    assert "<b>\"'\\x1b[31m" in text and "\x1b" not in text and "of 1,000,000" in text
    assert status["round"] > 0 and {"host", NASTY} <= {node["name"] for node in status["nodes"]}


def test_the_doctor_passes_a_sound_machine_and_gives_remedies(swarm, running, tmp_path):
    sound = swarm.command(
        "doctor", running[0].address, "--home", tmp_path / "new", "--device", "cpu", "--json"
    )
    assert [check["check"] for check in sound.events("check")] == [
        "device",
        "kernels",
        "memory",
        "disk",
        "network",
        "run",
        "speed",
    ]
    assert sound.events("check")[-1]["message"].startswith("The whole model in the roomy mode gives about")

    (tmp_path / "file").touch()
    elsewhere = running[0].address.replace(running[0].peer_id, running[1].peer_id)
    ill = swarm.start(PEER, "doctor", elsewhere, "--home", tmp_path / "file", "--device", "cuda:99", "--json")

    assert ill.wait() == 1
    assert [check["check"] for check in ill.events(verdict="failed") if check["remedy"]] == [
        "device",
        "disk",
        "network",
    ]
