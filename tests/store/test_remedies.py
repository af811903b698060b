"""What a message tells its reader to do can be done."""

import argparse
import ast
import re
import shutil
import socket
import sqlite3
from pathlib import Path
from unittest.mock import patch

import pytest

from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.limits import MAX_ROUNDS
from tests.homes import bootstrap_main, command, host, join, peer_main, quick_run

ROOT = Path(__file__).parents[2]
MESSAGES = ("UserError", "Notice", "Skipped", "error")


def messages():
    for folder in ("distro_swarm", "peer", "bootstrap"):
        for path in (ROOT / folder).rglob("*.py"):
            for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] in MESSAGES:
                    parts = (one.value for one in ast.walk(call) if isinstance(one, ast.Constant))
                    yield f"{path.name}:{call.lineno}", "…".join(one for one in parts if isinstance(one, str))


def parsers(main):
    with patch.object(argparse.ArgumentParser, "parse_args", side_effect=SystemExit, autospec=True) as parse:
        with pytest.raises(SystemExit):
            main([])
        return parse.call_args.args[0]._subparsers._group_actions[0].choices


def test_every_flag_command_setting_and_page_that_a_message_names_exists():
    programs = {"distro-peer": parsers(peer_main), "distro-bootstrap": parsers(bootstrap_main)}
    flags = {
        flag for one in programs.values() for each in one.values() for flag in each._option_string_actions
    }
    settings = (ROOT / "docs" / "run-file.md").read_text(encoding="utf-8")
    found = list(messages())
    assert len(found) > 150
    for place, text in found:
        for flag in re.findall(r"--[a-z][a-z-]+", re.sub(r"\b(pip|uv|pipx|hf|git) [^`]*", "", text)):
            assert flag in flags, place
        for program, name in re.findall(r"(distro-peer|distro-bootstrap) ([a-z]+)", text):
            assert name in programs[program], place
        for key in re.findall(
            r"\[(?:run|model|data|optimizer|swarm)\] ([a-z]+_[a-z_]+|[a-z]+(?=[.,]| =))", text
        ):
            assert re.search(rf"`{key}\b", settings), place
        for page in re.findall(r"docs/[\w-]+\.md", text):
            assert (ROOT / page).exists(), place


def test_the_remedies_of_the_hosts_commands(home):
    def say(*words):
        return command(*words, "--home", home)

    assert "revoke that one first" in say("invite", "Attic").refusal
    say("revoke", "attic").succeeded()
    say("invite", "Attic").succeeded()

    assert "or a peer id" in say("revoke", "nobody").refusal
    say("revoke", Identity().peer_id).succeeded()

    assert "Add fewer" in say("extend", MAX_ROUNDS).refusal
    say("end").succeeded()
    assert "`distro-bootstrap extend N` reopens it" in say("pause").refusal
    say("extend", 3).succeeded()
    assert join(home).succeeded().events("finished")[0]["round"] == 13


def test_the_remedies_of_a_host_that_cannot_start(new_home, run_file, tmp_path):
    assert "Give a run file" in host(tmp_path / "empty").refusal
    assert "raise --max-disk" in host(new_home, run_file, "--max-disk", "1MB").refusal
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "port 0" in host(new_home, "--listen", f"127.0.0.1:{busy.getsockname()[1]}").refusal
    host(new_home, "--max-disk", "1GB", "--listen", "127.0.0.1:0").succeeded()

    (other := tmp_path / "other.toml").write_text(quick_run(3))
    assert "pass a new --home" in host(new_home, other).refusal
    (tmp_path / "empty" / "run.key").touch()
    assert "Move it away to get a new key" in host(tmp_path / "empty", other).refusal
    (tmp_path / "empty" / "run.key").unlink()
    host(tmp_path / "empty", other).succeeded()

    shutil.copy(tmp_path / "empty" / "manifest.bin", new_home)
    assert "of another run than log.db.\nMove it away" in host(new_home).refusal
    (new_home / "manifest.bin").unlink()
    host(new_home, run_file).succeeded()


def test_an_export_that_lacks_weights_works_once_the_host_has_rebuilt_them(new_home, run_file, tmp_path):
    shutil.rmtree(new_home / "blobs")
    assert "given its run file" in command("export", tmp_path / "out", "--home", new_home).refusal
    host(new_home, run_file).succeeded()
    command("export", tmp_path / "out", "--home", new_home).succeeded()


@pytest.mark.parametrize(("free", "expected"), [(0, "disk is full"), (10**12, "Check the disk")])
def test_a_failed_write_is_blamed_on_a_full_disk_only_if_it_is_full(new_home, free, expected):
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorname = "SQLITE_IOERR_WRITE"
    with patch("distro_swarm.store.log.Log.set_fact", side_effect=error), patch("shutil.disk_usage") as usage:
        usage.return_value.free = free
        assert expected in host(new_home).refusal
