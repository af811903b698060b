import asyncio
import re
import subprocess
import sys
from argparse import ArgumentParser, ArgumentTypeError
from datetime import UTC, datetime, time
from pathlib import Path

import pytest

from distro_bootstrap import host
from distro_bootstrap.main import main as bootstrap_main
from distro_peer import export, join
from distro_peer.main import main
from distro_swarm.console import shifts
from distro_swarm.console.serving import network_from
from distro_swarm.console.settings import setting_names
from distro_swarm.console.units import parse_hours, parse_rate, parse_size, ratio, seconds, whole_number
from distro_swarm.protocol.address import Endpoint
from distro_swarm.protocol.errors import UserError

SAMPLE = Path(__file__).parents[1] / "formats" / "v1" / "config.toml"
COUNT, RATIO, SECONDS = (kind(1, 10**10) for kind in (whole_number, ratio, seconds))


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_rate, "8Mbit", 1e6),
        (parse_rate, " 8 mbps ", 1e6),
        (parse_rate, "1.5MB/s", 1.5e6),
        (parse_rate, "100KiB", 102_400),
        (parse_size, "2G", 2e9),
        (parse_size, "2 gb", 2e9),
        (parse_size, "1GiB", 2**30),
        (parse_size, ".5 terabytes", 5e11),
        (parse_size, "2e9 bytes", 2e9),
        (parse_rate, "8 Megabits per second", 1e6),
        (parse_rate, "2 MB / sec", 2e6),
        *((COUNT, text, 7 * 10**9) for text in ("7B", "7 billion", "7e9", "7,000,000,000", "7_000_000_000")),
        (COUNT, "1.1b", 1_100_000_000),
        (COUNT, "350M", 350_000_000),
        (COUNT, "10\u202f000", 10_000),
        *((RATIO, text, 10_000) for text in ("10,000×", "10000x", "10k", "10000:1")),
        *((SECONDS, text, 90) for text in ("90", "90s", "1.5m", "1.5 Minutes")),
    ],
)
def test_units(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_rate, "10", "needs a unit"),
        (parse_rate, "10M", "bits or bytes"),
        (parse_rate, "10Mb/s", "bits or bytes"),
        (parse_rate, "1kbit", "too slow"),
        (parse_size, "1,5GB", "not a number"),
        (parse_size, "5Gbit", "not a size"),
        *((COUNT, text, "whole number") for text in ("10.000", "1,5B", "1,200M", "1.5", "7GB", "1e99", "")),
        (parse_size, "1" * 38 + "GB/s", "not a number"),
        (parse_hours, "22-7 Europe/Berln", "not a known time zone"),
        (parse_hours, "22-7 EST", "like Europe/Berlin"),
        (parse_hours, "25:00-07:00", "22:00-07:00"),
        (parse_hours, "10-7am", "22:00-07:00"),
    ],
)
def test_unclear_values_are_refused(parse, text, cause):
    with pytest.raises(ArgumentTypeError, match=cause):
        parse(text)


@pytest.mark.parametrize(
    "text", ["22:00-07:00", "22 – 7", "10pm-7AM", "10 pm to 7 am", "22:00-24:00, 0:00-7:00"]
)
def test_hours_run_past_midnight(text):
    moments = [time(21, 59), time(22), time(3), time(6, 59), time(7)]
    assert list(map(parse_hours(text).include, moments)) == [False, True, True, True, False]


def test_hours_are_in_the_zone_that_they_name_and_never_in_an_unknown_one(monkeypatch, tmp_path):
    def reason(hours):
        return asyncio.run(shifts.Shifts(parse_hours(hours), tmp_path / "pause", None).reason_to_pause())

    monkeypatch.setattr(shifts, "MACHINE_ZONE", tmp_path / "absent")
    monkeypatch.delenv("TZ", raising=False)
    in_tokyo = datetime.now(UTC).hour + 9
    span = f"{(in_tokyo - 1) % 24}-{(in_tokyo + 2) % 24}"

    assert reason(f"{span} asia/tokyo") is None
    assert reason(f"{span} UTC").endswith(" UTC")
    with pytest.raises(UserError, match="no time zone"):
        reason(span)


@pytest.fixture
def parsed(monkeypatch):
    def parse(*arguments):
        seen = []
        for command in (join, export):
            monkeypatch.setattr(command, "run", seen.append)
        return seen[0] if main(list(map(str, arguments))) == 0 else None

    return parse


def test_a_flag_beats_the_environment_which_beats_the_file(parsed, monkeypatch):
    monkeypatch.setenv("DISTRO_CONFIG", str(SAMPLE))
    monkeypatch.setenv("DISTRO_MAX_UPLOAD", "16Mbit")
    monkeypatch.setenv("DISTRO_NAME", "from the environment")

    args = parsed("join", "--name=typed")

    assert (args.name, args.max_upload, args.max_disk, args.threads) == ("typed", 2e6, 20e9, 2)
    assert (str(args.hours), args.no_port_map, args.announce) == ("22:00-07:00", True, ["example.org:31337"])
    assert args.addresses[0].startswith("/dns/example.org/") and parsed("join", "typed").addresses == [
        "typed"
    ]
    assert parsed("export", "out").home == args.home == SAMPLE.parent / "state"


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("hub = true", "--hub on"),
        ("hub = false", "--hub off"),
        ("hub = 'Yes'", "--hub on"),
        ("dashboard = true", "--dashboard"),
        ("dashboard = false", "--dashboard off"),
        ("dashboard = 8000", "--dashboard 8000"),
        ("threads = 2.0\nwait = 1e3", "--threads 2 --wait 1000"),
        ("hours = ['22-7', '12-13']", "--hours 22-7,12-13"),
        ("device = ['cuda:0', 'cuda:1']", "--device cuda:0,cuda:1"),
        ("port_map = false", "--no-port-map"),
        ("addresses = ['a', 'b']", "a b"),
        ("max_upload = false\ntensorboard = false\nannounce = false", ""),
        ("data = ''\nhours = []\nport_map = true", ""),
    ],
)
def test_a_setting_in_its_natural_toml_form_means_its_flag(parsed, tmp_path, line, flags):
    (path := tmp_path / "config.toml").write_text(f"[peer]\n{line}")
    written, typed = parsed("join", "--config", path), parsed("join", *flags.split())
    assert vars(written) == vars(typed) | {"config": str(path), "run": written.run}


def test_a_bare_port_to_listen_on(parsed, tmp_path):
    (path := tmp_path / "config.toml").write_text("[peer]\nlisten = 4000")
    assert network_from(parsed("join", "--config", path), []).listen == Endpoint("0.0.0.0", 4000)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("name = '--json'", "name", "--json"),
        ("train_if = 'test \"$A\" = b'", "train_if", 'test "$A" = b'),
        ("address = ['-a', 'b c']", "addresses", ["-a", "b c"]),
        ("announce = ['a:1', 'b:2']", "announce", ["a:1", "b:2"]),
    ],
)
def test_a_value_is_never_taken_for_a_flag_or_split(parsed, tmp_path, line, name, value):
    (path := tmp_path / "config.toml").write_text(f"[peer]\n{line}")
    args = parsed("join", "--config", path)
    assert getattr(args, name) == value and not args.json


def test_a_bootstrap_takes_its_own_section(monkeypatch, tmp_path):
    (path := tmp_path / "config.toml").write_text("[bootstrap]\nrun_file = 'a.toml'\njoin = ['a', 'b']")
    monkeypatch.setattr(host, "run", (seen := []).append)
    for typed in ([], ["b.toml", "--join", "c"]):
        assert bootstrap_main(["host", "--config", str(path), *typed]) == 0
    assert [(args.run_file, args.join) for args in seen] == [
        (tmp_path / "a.toml", ["a", "b"]),
        (Path("b.toml"), ["c"]),
    ]


@pytest.mark.parametrize(("run", "command"), [(main, join), (bootstrap_main, host)])
def test_every_flag_of_a_node_is_a_setting_of_the_same_name(capsys, run, command):
    name = command.__name__.rpartition(".")[2]
    with pytest.raises(SystemExit):
        run([name, "--help"])
    flags = set(re.findall(r"\[--([\w-]+)", capsys.readouterr().out)) - {"config", "run"}
    command.register(commands := ArgumentParser().add_subparsers())

    names = {one.replace("_", "-") for one in setting_names(commands.choices[name])}
    assert names == flags | {"address" if command is join else "run-file"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_from_windows(parsed, tmp_path, encoding):
    (path := tmp_path / "config.toml").write_bytes('\r\n[Peer]\r\nMax-Disk = "1 GB"\r\n'.encode(encoding))
    assert parsed("join", "--config", path).max_disk == 1e9


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[peer]\nmax_uplaod = "1Mbit"', "Did you mean max_upload?"),
        ('max_upload = "1Mbit"', "under [peer]"),
        ("[peer]\nmax_upload = 10", "config.toml: max_upload is not valid: '10' needs a unit"),
        ("[peer]\nmax_disk = '--'", "one value"),
        ("[peer]\nrun = 'a'", "no setting 'run'"),
        ("[peer]\njson = 'perhaps'", "true or false"),
        ("[peer]\nname = ['a']", "one value"),
        ("[peer]\ntensorboard = true", "takes a value"),
        ("[peer]\nport_map = true\nno_port_map = true", "sets both"),
        ('[peer]\nhome = "D:\\temp"', "single quotes"),
        ("[peer", "not a valid config file"),
        ("#" * 100_000, "over 64 KiB"),
        ("version = 2", "Upgrade"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_file_is_explained(parsed, tmp_path, capsys, text, expected):
    (path := tmp_path / "config.toml").write_text(text)
    assert parsed("join", "--config", path) is None
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("program", ["distro_peer", "distro_bootstrap"])
def test_help_has_examples_and_loads_nothing_heavy(program):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"{program}.main", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}

    assert ran.returncode == 0 and "examples:" in ran.stdout
    assert "argparse" in imported and not imported & {"torch", "numpy", "hivemind", "aiohttp", "rich"}
