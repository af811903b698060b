"""Real nodes, watched in a real browser."""

import functools
import os
import signal
import socket

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import faults
from tests.dashboard.client import HOSTILE, TAMED, get, metrics, stats, until
from tests.harness import small_run

SLOW = functools.partial(faults.paced, 0.4)


def credit_at(url):
    now = stats(url)
    place = now["progress"]["seal"], now["progress"]["credit_round"]
    return place, {peer["id"]: peer["credit"] for peer in now["peers"] if peer["credit"]}


def test_a_swarm_in_the_browser(swarm, browser, tmp_path):
    host = swarm.host(small_run(100_000, checkpoint_every=5), "--dashboard", "127.0.0.1:0")
    url = host.wait_for("listening")["dashboard"]
    browser.get(url)
    until(lambda: browser.text("#time-left") == "Waiting for peers", "the empty page")
    assert browser.text("#join-command") == f"distro-peer join {host.address}"

    logs = tmp_path / "logs"
    steady = swarm.peer("steady", host.address, "--dashboard", "0", "--tensorboard", logs, prepare=SLOW)
    doomed = swarm.peer("doomed", host.address, "--name", HOSTILE, prepare=SLOW)
    row = f'tr[data-peer="{doomed.peer_id}"]'

    def points():
        return int(browser.one("#loss-chart .plot").get_attribute("data-points"))

    until(lambda: browser.text(f"{row} .state") == "Training", "the peer in the table")
    before = until(points, "a first point")
    until(
        lambda: points() > before + 2 and browser.text(".tile.good strong") == "Identical", "a longer chart"
    )
    until(lambda: "traffic in all" in browser.text("#traffic"), "the measured traffic")
    assert browser.one("#loss-chart canvas").is_displayed()
    assert browser.text("#network-note").startswith("3 nodes")
    assert browser.text(f"{row} .name a") == TAMED and not browser.texts("main img")
    assert TAMED in {sample.labels.get("name") for sample in metrics(url)}

    own_url = steady.wait_for("listening")["dashboard"]
    ours, theirs = until(
        lambda: (views := (credit_at(url), credit_at(own_url)))[0][0] == views[1][0] and views,
        "both nodes at one seal",
    )
    assert ours == theirs and ours[1].keys() == {steady.peer_id, doomed.peer_id}
    assert stats(own_url)["run"]["join"] == f"distro-peer join {host.address}"
    for peer in (steady, doomed):
        endpoint = peer.address.partition("/p2p/")[0].encode()
        for path in ("/api/stats", "/metrics", f"/api/peers/{peer.peer_id}"):
            assert endpoint + b"/" not in get(url, path).body + get(own_url, path).body

    doomed.kill()
    until(lambda: browser.text(f"{row} .state") == "Gone", "the killed peer to be shown as gone")
    assert f"{TAMED}dropped out" in browser.text("#events")
    browser.one(f"{row} .name a").click()
    until(lambda: browser.text("#peer-head h1") == TAMED, "the peer's own page")
    assert browser.one("#credit-chart canvas").is_displayed() and not browser.texts("main img")
    assert browser.complaints() == []

    host.signal(signal.SIGSTOP)
    missed = range(steady.round + 2, steady.round + 12)
    steady.wait_for_round(missed.stop)
    host.signal(signal.SIGCONT)

    def timed():
        recent = stats(url)["recent"]
        return {at for at, seconds in zip(recent["round"], recent["round_seconds"], strict=True) if seconds}

    until(lambda: max(timed(), default=0) > missed.stop, "a round to be timed after the freeze")
    assert timed().isdisjoint(missed)

    os.kill(steady.pid, signal.SIGTERM)
    assert steady.wait() == 0
    written = EventAccumulator(str(logs)).Reload()
    logged = {one.step: one.value for one in written.Scalars("loss/training")}
    first = min(logged.keys() & steady.chain().keys())
    assert logged[first] == pytest.approx(steady.chain()[first]["loss"])
    assert written.Scalars("loss/held_out")

    until(lambda: browser.text("#phase") == "Stalled", "the page to miss the trainers")
    seen = until(
        lambda: (now := stats(url))["at"] - now["progress"]["last_round_at"] > 4 and now, "the last round"
    )
    host.kill()
    until(lambda: browser.text("#phase") == "Offline", "the stale page")
    again = swarm.host(None, "--dashboard", "127.0.0.1:0")
    assert again.wait_for("listening")["dashboard"] == url
    until(lambda: browser.text("#phase") != "Offline", "the page to reconnect")
    after = stats(url)
    assert (after["history"], after["held_out"]) == (seen["history"], seen["held_out"])
    assert any(after["history"]["round_seconds"]) and after["held_out"]["round"]
    assert {peer["reported"]["name"]: peer["state"] for peer in after["peers"]} == {
        "host": "serving",
        "steady": "left",
        TAMED: "gone",
    }


def test_a_busy_dashboard_port_is_refused_before_the_run_is_built(swarm):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        host = swarm.host(small_run(10), "--dashboard", f"127.0.0.1:{busy.getsockname()[1]}")
        assert "--dashboard with another port" in host.refusal()
    assert not (host.home / "manifest.bin").exists()
