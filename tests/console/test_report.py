"""`doctor --report`, on a home that holds keys, an invitation and private data."""

import base64
import json
import logging
import shutil

import base58
import pytest
import torch

from distro_peer.main import main
from distro_swarm.console import checkup
from distro_swarm.console.diagnostics import LOG_FILE, diagnostic_log
from distro_swarm.protocol.admission import Token
from distro_swarm.protocol.errors import UserError
from tests.homes import command, host, join, quick_run

DIARY = "Dear diary, the xylophone is under the stairs. "


def doctor(*words):
    return main(["doctor", "--device", "cpu", *map(str, words)])


@pytest.fixture(autouse=True)
def no_daemon(monkeypatch):
    def network(self):
        return "nothing answers at swarm.example.org:31337", "Try later."

    monkeypatch.setattr(checkup._Checkup, "network", network)


def failure_that_quotes(text):
    raise KeyError(text)


def test_a_report_has_the_facts_and_no_secret(tmp_path, monkeypatch):
    home, data = tmp_path / "alice" / "home", tmp_path / "alice" / "therapy"
    data.mkdir(parents=True)
    (data / "tuesday.jsonl").write_text((json.dumps({"text": DIARY * 20, "diagnosis": 1}) + "\n") * 20)
    run = quick_run(4, invite_only=True, faults=0).replace("[data]\n", "[data]\nprivate = true\n#")
    (tmp_path / "run.toml").write_text(run)
    host(home, tmp_path / "run.toml").succeeded()
    token = command("invite", "attic", "--home", home).succeeded().stdout.strip()
    joined = join(home, "--invite", token, "--data", data).succeeded()
    assert "tuesday" in (home / LOG_FILE).read_text()  # in a warning about the unused field
    (home / LOG_FILE).rename(home / f"{LOG_FILE}.1")
    with pytest.raises(UserError), diagnostic_log(home, "info"):
        log = logging.getLogger("distro_swarm.core.core")
        log.info("Dropped 12D3KooWabc: it went silent")
        log.info("Dialled /ip4/203.0.113.7/tcp/1, /dns/me.example/tcp/2, [2001:db8::7]:3 and 2001:db8::8")
        log.info("Given %s, and %s/tuesday.jsonl", token, data)
        raise UserError(f"Line 3 is not JSON: {DIARY}", "Correct it.")
    with pytest.raises(KeyError), diagnostic_log(home, "info"):
        failure_that_quotes(f"{DIARY}\n{DIARY}")
    (tmp_path / "config.toml").write_text(
        f"[peer]\ninvite = '{token}'\ndata = '{data}'\ntrain_if = 'login hunter2'\nmax_upload = '8Mbit'\n"
        "address = '/dns/me.example/tcp/2/p2p/12D3KooW'\nname = 'Alice Smith'"
    )
    monkeypatch.setenv("DISTRO_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))

    assert doctor("--home", home, "--invite", token, "--report", tmp_path / "report.json") == 0

    report = json.loads(text := (tmp_path / "report.json").read_text())
    assert report["versions"]["torch"] == torch.__version__ and "distro-swarm" in report["versions"]
    assert [one["check"] for one in report["checks"]] == ["device", "kernels", "memory", "disk", "network"]
    assert report["settings"]["max_upload"] == "1000000.0" and report["settings"]["invite"] == "(left out)"
    assert report["run"]["id"] == joined.events("joined")[0]["run"]
    assert report["run"]["round"] == 4 and report["run"]["rules"]["invite_only"]
    assert "Started distro-swarm" in report["log"][0] and "train.data.notes: (left out)" in text
    assert "INFO distro_swarm.core.core: Dropped 12D3KooWabc: it went silent" in text
    assert "in failure_that_quotes" in text and "    KeyError" in report["log"]

    keys = [(home / name).read_bytes()[-64:][:32] for name in ("identity.key", "run.key")]
    keys.append(Token.from_text(token).secret)
    spellings = (
        bytes.hex,
        lambda key: base64.b64encode(key).decode(),
        lambda key: base58.b58encode(key).decode(),
    )
    private = ["xylophone", "therapy", "tuesday", "diagnosis", "hunter2", "alice", "Alice"]
    hosts = ["203.0.113.7", "me.example", "2001:db8", "swarm.example.org"]
    secrets = [token[-30:], *private, *hosts, *(spell(key) for key in keys for spell in spellings)]
    assert [secret for secret in secrets if secret in text] == []

    shutil.copy(tmp_path / "run.toml", home / "log.db")
    assert doctor("--home", home, "--report", tmp_path / "damaged.json") == 0
    assert "damaged" in json.loads((tmp_path / "damaged.json").read_text())["run"]


def test_a_report_needs_no_run_and_replaces_no_file(tmp_path, capsys):
    words = ("--home", tmp_path / "none", "--report", path := tmp_path / "report.json")
    assert doctor(*words) == 0
    report = json.loads(written := path.read_text())
    assert "holds no run" in report["run"] and report["log"] == [] and not (tmp_path / "none").exists()

    assert doctor(*words) == 1 and "exists already" in capsys.readouterr().err
    assert path.read_text() == written
