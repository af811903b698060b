"""`distro-peer service`, with the system's service manager replaced by a recorder."""

import os
import plistlib
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from distro_peer import windowless
from distro_peer.main import main
from distro_swarm.console import services
from distro_swarm.protocol.identity import peer_id

ADDRESS = f"/ip4/127.0.0.1/tcp/9/p2p/{peer_id(bytes(32))}"
AWKWARD = 'Zoë\'s "attic" 100%h $HOME \\ <&> ;'
unix = pytest.mark.skipif(sys.platform == "win32", reason="needs a Unix user")


class Calls(list):
    failing = None

    def run(self, command, **_):
        self.append(line := " ".join(map(str, command)))
        return subprocess.CompletedProcess(
            command, int(bool(self.failing and self.failing in line)), "", "no bus"
        )


@pytest.fixture
def manager(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE", "XDG_CONFIG_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in {"USERDOMAIN": "PC", "USERNAME": "zoe", "DISTRO_MAX_DISK": "9GB"}.items():
        monkeypatch.setenv(name, value)

    def use(kind):
        monkeypatch.setattr(services, "service_named", kind)
        monkeypatch.setattr(services, "subprocess", calls := Calls())
        calls.list2cmdline = subprocess.list2cmdline
        return calls

    return use


def install(*words):
    return main(["service", "install", *words])


@pytest.mark.parametrize(
    ("kind", "start", "stop"),
    [
        (services.Systemd, "--user restart distro-peer.service", "--user disable --now distro-peer.service"),
        pytest.param(services.Launchd, "launchctl bootstrap gui/", "launchctl bootout gui/", marks=unix),
        (services.TaskScheduler, "/Run /TN distro-peer", "/Delete /F /TN distro-peer"),
    ],
)
def test_each_home_has_its_own_service(manager, tmp_path, capsys, kind, start, stop):
    calls, path, other = manager(kind), kind("distro-peer").path, str(tmp_path / "second")
    assert install("--name", "attic", ADDRESS) == 0 and any(start in call for call in calls)
    assert install(ADDRESS, "--home", other) == 0 and len(list(path.parent.iterdir())) == 2
    assert main(["service", "remove", "--home", other]) == 0 and list(path.parent.iterdir()) == [path]
    assert sys.platform == "win32" or path.stat().st_mode & 0o077 == 0
    assert main(["service", "remove"]) == 0 and stop in calls[-1] and not path.exists()
    assert main(["service", "remove"]) == 1 and "No service is installed" in capsys.readouterr().err


@pytest.mark.parametrize("words", [[], ["nonsense"], [ADDRESS, "--invite", "x"], [ADDRESS, "--name", "a\nb"]])
def test_a_mistake_is_refused_before_anything_is_installed(manager, words):
    calls = manager(services.Systemd)
    assert install(*words) == 1 and not calls and not services.Systemd("distro-peer").path.exists()


def test_a_manager_that_refuses_leaves_things_as_they_were(manager, capsys):
    calls, path = manager(services.Systemd), services.Systemd("distro-peer").path
    calls.failing = "systemctl"
    assert install(ADDRESS) == 1 and "no bus" in capsys.readouterr().err and not path.exists()
    calls.failing = "loginctl"
    assert install(ADDRESS, "--name", "first") == 0 and "while you are logged in" in capsys.readouterr().out
    calls.failing = "systemctl"
    assert install(ADDRESS, "--name", "second") == 1 and b"first" in path.read_bytes()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_reads_back_the_same_words(manager):
    manager(services.Systemd)
    assert install(ADDRESS, "--name", AWKWARD) == 0
    command = ["systemd-analyze", "verify", services.Systemd("distro-peer").path]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    )
    assert done.returncode == 0 and "Environment: DISTRO_MAX_DISK=9GB" in done.stdout
    line = done.stdout.partition("Command Line: ")[2].partition("\n")[0]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    assert words == [sys.executable, "-P", "-u", "-m", "distro_peer.main", "join", ADDRESS, "--name", AWKWARD]


@unix
def test_launchd_gets_the_same_words_and_restarts_only_a_failure(manager):
    manager(services.Launchd)
    assert install(ADDRESS, "--name", AWKWARD) == 0
    agent = plistlib.loads(services.Launchd("distro-peer").path.read_bytes())
    assert agent["ProgramArguments"][-4:] == ["join", ADDRESS, "--name", AWKWARD]
    assert agent["EnvironmentVariables"]["DISTRO_MAX_DISK"] == "9GB"
    assert agent["KeepAlive"] == {"SuccessfulExit": False}


def test_a_windows_task_has_no_time_limit_and_gets_the_same_words(manager):
    manager(services.TaskScheduler)
    assert install(ADDRESS, "--name", AWKWARD) == 0
    task = ElementTree.parse(services.TaskScheduler("distro-peer").path)
    assert task.findtext(".//{*}ExecutionTimeLimit") == "PT0S"
    words = task.findtext(".//{*}Arguments")
    assert words.endswith(subprocess.list2cmdline(["--", "join", ADDRESS, "--name", AWKWARD]))
    assert "DISTRO_MAX_DISK=9GB" in words


def test_on_windows_a_failure_is_logged_and_tried_again(manager, tmp_path, monkeypatch):
    outcomes = [lambda: 1, lambda: 1 / 0, lambda: 0]

    def peer(arguments):
        print(os.environ["DISTRO_MAX_DISK"], *arguments)
        return outcomes.pop(0)()

    monkeypatch.setattr(windowless, "main", peer)
    monkeypatch.setattr(windowless, "RESTART_SECONDS", 0)
    windowless.keep_running([str(log := tmp_path / "log"), "DISTRO_MAX_DISK=a=b", "--", "join", "x"])
    assert log.read_text().count("a=b join x") == 3 and "ZeroDivisionError" in log.read_text()
