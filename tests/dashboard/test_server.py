"""The HTTP interface and the flags."""

import argparse
import gzip
import json
import re
import socket
from pathlib import Path

import msgspec
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distro_swarm.console import watching
from distro_swarm.dashboard.server import STATIC, _bind
from distro_swarm.dashboard.stats import Stats
from distro_swarm.dashboard.tensorboard import TensorBoardLog
from distro_swarm.node import watcher as observer_watcher
from distro_swarm.protocol.address import Endpoint
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.identity import peer_id
from tests.dashboard.client import HOSTILE, TAMED, get, metrics, stats
from tests.dashboard.scene import Scene, Still, keys, serving

ANN, BOB, CAT = keys(3)
MANUAL = Path(__file__).parents[2] / "docs" / "dashboard.md"


@pytest.fixture
def url(scene):
    scene.grow(6, [ANN, BOB])
    scene.say(ANN, HOSTILE, device=HOSTILE, held_out=(5, 2.5), links=[BOB])
    with serving(Still(scene.snapshot(), ANN)) as started:
        yield started


def fields(value, path=""):
    if isinstance(value, dict):
        return {
            field for key, one in value.items() for field in {f"{path}.{key}", *fields(one, f"{path}.{key}")}
        }
    return {field for one in value for field in fields(one, path)} if isinstance(value, list) else set()


def test_version_1_of_the_json_keeps_its_fields(url):
    sample = (Path(__file__).with_name("samples") / "stats-1.json").read_bytes()
    assert msgspec.json.decode(sample, type=Stats).version == stats(url)["version"] == 1
    assert fields(json.loads(sample)) <= fields(stats(url))


def test_the_manual_names_every_field_and_metric(url):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", MANUAL.read_text().replace("```", "")))))
    assert {field.rpartition(".")[2] for field in fields(stats(url))} - words == set()
    names = re.findall(r"# TYPE distro_(\w+)", get(url, "/metrics").body.decode())
    assert set(names) - words == set()


def test_a_hostile_name_stays_one_label_and_carries_no_escape(url):
    samples = metrics(url)
    [info] = [one for one in samples if one.name == "distro_peer_info" and one.labels["peer"] == peer_id(ANN)]
    assert info.labels == {"peer": peer_id(ANN), "name": TAMED, "device": TAMED, "role": "trainer"}
    values = {sample.name: sample.value for sample in samples if not sample.labels}
    assert (values["distro_round"], values["distro_tokens"], values["distro_held_out_loss"]) == (6, 120, 2.5)
    for path in ("/metrics", "/api/stats", f"/api/peers/{peer_id(ANN)}"):
        assert get(url, path).body.decode().replace("\n", "").isprintable()


def test_a_peer_s_detail(url):
    detail = json.loads(get(url, f"/api/peers/{peer_id(ANN)}").body)
    assert (detail["credit"]["value"][-1], detail["recent"]["value"]) == (60, [10] * 6)
    assert [get(url, f"/api/peers/{id_}").status for id_ in (peer_id(CAT), "nonsense")] == [404, 400]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9", 200),
        ("[::1]:9", 200),
        ("127.0.0.1", 200),
        ("a.example", 403),
        ("localhost.example", 403),
    ],
)
def test_on_loopback_only_local_names_are_answered(url, host, status):
    assert get(url, "/api/stats", Host=host).status == status


def test_it_is_read_only_and_serves_only_its_own_files(url):
    assert get(url, "/api/stats", "POST").status == 405
    for path in ("/static/../server.py", "/static/%2e%2e/server.py", f"/static/{STATIC.parent}/server.py"):
        assert get(url, path).status == 404
    page = get(url, "/")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert get(url, "/", If_None_Match=page.headers["ETag"]).status == 304
    assert gzip.decompress(get(url, "/", Accept_Encoding="gzip").body) == page.body
    assert b"MIT" in get(url, "/static/vendor/uPlot.LICENSE.txt").body


def parsed(role, *flags):
    watching.add_watching(parser := argparse.ArgumentParser(), role)
    return parser.parse_args(flags)


def test_a_bootstrap_serves_by_default_and_a_peer_when_asked():
    assert watching.watch_from(parsed("bootstrap")) and watching.watch_from(parsed("peer", "--dashboard"))
    assert not watching.watch_from(parsed("peer"))
    assert not watching.watch_from(parsed("bootstrap", "--dashboard", "OFF"))


@pytest.mark.parametrize("text", ["on", "0", ":0", "http://127.0.0.1:0/"])
def test_it_is_on_loopback_unless_told_otherwise(text):
    assert all(endpoint.is_loopback for endpoint in watching._endpoints(text))


def test_a_busy_default_port_gives_way_to_a_free_one(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        monkeypatch.setattr(watching, "DASHBOARD_PORT", busy.getsockname()[1])
        with _bind(watching._endpoints("on"), 0) as listener:
            assert listener.getsockname() != busy.getsockname()


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--dashboard", "soon"), ("--dashboard", "99999"), ("--tensorboard", f"{__file__}/logs")],
)
def test_a_bad_value_names_its_flag(flag, value):
    with pytest.raises(UserError, match=flag):
        watching.watch_from(parsed("peer", flag, value))


def test_the_install_source_is_a_url_that_a_stranger_can_fetch(capsys):
    assert (
        parsed("peer", "--install-from", " git+https://me:pw@a.example/s ").install_from
        == "git+https://a.example/s"
    )
    with pytest.raises(SystemExit):
        parsed("peer", "--install-from", "git@a.example:s.git")
    assert "git+https://" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("host", "source", "is_shown"),
    [
        ("127.0.0.1", "git+file:///home/ann/swarm@abc", True),
        ("0.0.0.0", "git+file:///home/ann/swarm@abc", False),
        ("0.0.0.0", "git+https://a.example/swarm@abc", True),
    ],
)
def test_a_public_page_shows_no_local_path(monkeypatch, host, source, is_shown):
    monkeypatch.setattr(observer_watcher, "own_source", lambda: source)
    assert observer_watcher.source_to_show([Endpoint(host, 0)]) == (source if is_shown else None)


def test_tensorboard_forgets_undone_rounds_and_skips_losses_that_nobody_told(tmp_path):
    scene = Scene(tmp_path, sink=(log := TensorBoardLog(tmp_path / "logs")))
    scene.grow(4, [ANN], loss=3.0)
    scene.poll()
    scene.switch(scene.block(scene.head.parent.parent, [BOB, CAT], loss=1.0))
    scene.grow(2, [BOB], loss=0.0)
    scene.poll()
    log.close()
    scalars = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("loss/training")
    assert [(one.step, one.value) for one in scalars] == [(1, 3), (2, 3), (3, 1)]
