"""The Docker and systemd files, checked as far as they can be without an engine or a running systemd."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from distro_bootstrap import host
from distro_bootstrap.main import main as bootstrap_main
from distro_peer import join
from distro_peer.main import main as peer_main
from distro_swarm.train.runfile import load_run_file
from tests.dashboard.scene import Scene, Still, serving

ROOT = Path(__file__).parents[2]
DOCKER, DEPLOY = ROOT / "docker", ROOT / "deploy"


def parser_of(command):
    commands = argparse.ArgumentParser().add_subparsers()
    command.register(commands)
    [parser] = commands.choices.values()
    return parser


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("hadolint"), reason="needs hadolint and Docker Compose")
def test_hadolint_and_compose_accept_the_docker_files():
    done = run(DOCKER / "check")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units(tmp_path):
    units = sorted(shutil.copytree(DEPLOY, tmp_path / "units").glob("*.service"))
    for unit in units:
        unit.write_text(unit.read_text().replace("/opt/distro-swarm/bin", str(Path(sys.executable).parent)))
    done = run("systemd-analyze", "verify", *units)
    assert len(units) == 2 and done.returncode == 0 and "distro-swarm" not in done.stderr, done.stderr


def test_every_variable_and_flag_in_these_files_exists():
    parsers = [parser_of(join), parser_of(host)]
    files = [DOCKER / "Dockerfile", DOCKER / "compose.yaml", *DEPLOY.glob("*.service"), *DEPLOY.glob("*/*")]
    variables = {name.lower() for file in files for name in re.findall(r"DISTRO_(\w+)", file.read_text())}
    names = {name for parser in parsers for name in vars(parser.parse_args([]))}
    assert {"home"} < variables <= {"address", *names}
    commands = " ".join(re.findall(r"command: .*", (DOCKER / "compose.yaml").read_text()))
    flags = {flag for parser in parsers for flag in re.findall(r"--[\w-]+", parser.format_usage())}
    assert {"--name"} < set(re.findall(r"--[\w-]+", commands)) <= flags


@pytest.mark.parametrize(("section", "command"), [("peer", join), ("bootstrap", host)])
def test_the_example_settings_are_valid_also_when_uncommented(tmp_path, monkeypatch, section, command):
    config = tmp_path / "config.toml"
    config.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", (DEPLOY / "config.toml").read_text()))
    monkeypatch.setattr(command, "run", (seen := []).append)
    main, name = (peer_main, "join") if command is join else (bootstrap_main, "host")
    assert main([name, "--config", str(config)]) == 0
    [args] = seen
    assert args.dashboard == tomllib.loads(config.read_text())[section]["dashboard"]
    assert args.addresses if command is join else args.run_file == tmp_path / "run.toml"


def test_the_compose_run_file_loads():
    assert load_run_file(DOCKER / "run.toml").fingerprint


def test_the_health_check_gives_the_address_or_fails(tmp_path):
    snapshot = Scene(tmp_path).snapshot()
    with serving(Still(snapshot)) as url:
        command = sys.executable, "-I", DOCKER / "ask_node.py", url.removeprefix("http://")
        assert f"distro-peer join {run(*command).stdout.strip()}" == snapshot.stats.run.join
    stopped = run(*command)
    assert stopped.returncode == 1 and stopped.stderr.startswith("No dashboard answers")
