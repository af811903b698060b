"""The diagnostic log in a node's home."""

import asyncio
import logging
import re
from pathlib import Path

import pytest

from distro_swarm.console import diagnostics
from distro_swarm.console.diagnostics import LOG_FILE, diagnostic_log
from distro_swarm.protocol.admission import Token
from distro_swarm.store.home import open_home
from tests.homes import command, host, join, quick_run

NODE = logging.getLogger("distro_swarm.core.core")
DATA = logging.getLogger("distro_swarm.train.data.notes")
RECORD = re.compile(r"\d{4}-\d\d-\d\dT\S+ (DEBUG|INFO|WARNING|ERROR) distro_swarm\.\S+: ")


def logged(home):
    return (home / LOG_FILE).read_text(encoding="utf-8")


def test_a_stranger_s_text_cannot_forge_a_record_or_drive_a_terminal(tmp_path):
    hostile = "%s\x1b[2J\u202e\udc80\r\u2028\n2030-01-01T00:00:00+0000 INFO distro_swarm.core.core: forged"
    with diagnostic_log(tmp_path, "info"):
        NODE.info("Dropped it: %s", hostile)
        NODE.error("It failed", exc_info=ValueError(hostile))
    lines = logged(tmp_path).splitlines()

    assert all(line.isprintable() for line in lines)
    assert sum("forged" in line for line in lines) == 2
    assert [line[:4] != "2030" for line in lines if RECORD.match(line)] == [True] * 4


def test_the_log_keeps_the_newest_records_within_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "FILE_BYTES", 20_000)
    with diagnostic_log(tmp_path, "info"):
        for number in range(200):
            NODE.info("Record %d: %s", number, "x" * 10**5)

    assert sorted(path.name for path in tmp_path.iterdir()) == [LOG_FILE, f"{LOG_FILE}.1"]
    assert all(path.stat().st_size <= 20_000 for path in tmp_path.iterdir())
    assert "Record 199:" in logged(tmp_path)


@pytest.mark.parametrize(("level", "kept"), [("debug", 4), ("info", 3), ("warning", 2)])
def test_the_level_rules_the_file_and_only_warnings_about_data_reach_the_terminal(
    tmp_path, capsys, caplog, level, kept
):
    with diagnostic_log(tmp_path, level):
        DATA.warning("a record")
        NODE.error("a record")
        DATA.info("a record")
        NODE.debug("a record")

    assert logged(tmp_path).count("a record") == kept
    assert capsys.readouterr() == ("", "a record\n")
    assert not caplog.records  # its handler is on the root logger


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_a_full_disk_neither_stops_the_node_nor_fills_the_terminal(tmp_path, capsys):
    (tmp_path / LOG_FILE).symlink_to("/dev/full")
    with diagnostic_log(tmp_path, "info"):
        NODE.info("a record")
    assert capsys.readouterr() == ("", "")


@pytest.fixture
def run_file(tmp_path):
    (path := tmp_path / "run.toml").write_text(quick_run(3, invite_only=True))
    return path


def test_an_exception_in_the_loop_is_logged_and_one_that_ends_the_node_too(tmp_path, run_file):
    def fail_in_a_callback(node):
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        return True

    def fail_in_the_worker(node):
        node.post(KeyError("fatal"))

    home = tmp_path / "home"
    assert not host(home, run_file, until=fail_in_a_callback).succeeded().stderr
    with pytest.raises(KeyError):
        host(home, until=fail_in_the_worker)

    assert re.search(r"ERROR .*In the event loop.*\n(    .*\n)+    ZeroDivisionError", logged(home))
    assert re.search(r"ERROR .*Stopped by an error\n(    .*\n)+    KeyError: 'fatal'", logged(home))


def test_a_run_at_debug_level_logs_its_rounds_and_no_secret(tmp_path, run_file):
    home = tmp_path / "home"
    host(home, run_file, "--log-level", "DEBUG").succeeded()
    [invited] = command("invite", "ann", "--home", home, "--json").succeeded().events("invitation")
    assert not join(home, "--invite", invited["token"], "--log-level", "debug").succeeded().stderr
    text = logged(home)

    assert "Switched to a chain of 3 rounds" in text and "weights: missing -> loaded" in text
    with open_home(home) as opened:
        secrets = [opened.identity().seed, opened.run_key().seed, Token.from_text(invited["token"]).secret]
    spellings = [one for secret in secrets for one in (secret.hex()[:16], repr(secret)[2:18])]
    assert not any(one in text for one in (*spellings, invited["token"][-24:]))
