"""Runs a command in the background for this user, through systemd, launchd or Windows' Task Scheduler."""

import os
import plistlib
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

from ..protocol.errors import UserError
from ..store.files import write_atomically

RESTART_SECONDS = 30
STOP_SECONDS = 120
NICENESS = 15  # whoever sits at the machine comes first


@dataclass(frozen=True)
class Job:
    arguments: list[str]  # of distro-peer
    environment: dict[str, str]
    folder: Path

    @property
    def command(self) -> list[str]:
        """-P keeps the working folder's files from being imported."""
        return [sys.executable, "-P", "-u", "-m", "distro_peer.main", *self.arguments]


class Service(ABC):
    path: Path  # of its definition
    remedy: str  # for when the system's service manager refuses

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def definition(self, job: Job) -> bytes: ...

    @abstractmethod
    def _start(self) -> str:
        """Returns when it runs and where its output goes, in words."""

    @abstractmethod
    def _stop(self) -> None:
        """For good. It may have stopped already."""

    def _run(self, *command: str | Path) -> None:
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise UserError(f"Cannot run {command[0]}: {error.strerror}.", self.remedy) from None
        if done.returncode:
            raise UserError(f"{command[0]} failed: {(done.stderr or done.stdout).strip():.300}", self.remedy)

    def install(self, job: Job) -> str:
        """Replaces a service of the same name. If it cannot start, the earlier definition stays."""
        earlier = self.path.read_bytes() if self.path.exists() else None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, self.definition(job), mode=0o600)  # it may hold an invitation
        try:
            return self._start()
        except UserError:
            if earlier:
                write_atomically(self.path, earlier, mode=0o600)
            else:
                self.path.unlink()
            raise

    def remove(self) -> None:
        self._stop()
        self.path.unlink()


def _unit_word(text: str) -> str:
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%")):
        text = text.replace(special, escaped)
    return f'"{text}"'


class Systemd(Service):
    remedy = (
        "Run this as the user who logged in, without sudo, on a system with systemd. WSL2 needs systemd=true."
    )

    def __init__(self, name: str) -> None:
        super().__init__(name)
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = config / "systemd" / "user" / f"{name}.service"

    def definition(self, job: Job) -> bytes:
        lines = [
            "[Unit]",
            "Description=distro-swarm peer",
            "[Service]",
            f"ExecStart=:{' '.join(map(_unit_word, job.command))}",  # the colon keeps a $ as it is
            f"WorkingDirectory=-{str(job.folder).replace('%', '%%')}",
            *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in job.environment.items()),
            "Restart=on-failure",
            f"RestartSec={RESTART_SECONDS}",
            "KillMode=mixed",  # the node needs its network daemon to say goodbye
            f"TimeoutStopSec={STOP_SECONDS}",
            f"Nice={NICENESS}",
            "IOSchedulingClass=idle",
            "OOMScoreAdjust=500",
            "[Install]",
            "WantedBy=default.target",
        ]
        return os.fsencode("\n".join(lines) + "\n")

    def _start(self) -> str:
        for action in (["daemon-reload"], ["enable", self.path.name], ["restart", self.path.name]):
            self._run("systemctl", "--user", *action)
        when = "while you are logged in. To run it from boot: sudo loginctl enable-linger $USER"
        with suppress(UserError):
            self._run("loginctl", "--no-ask-password", "enable-linger")
            when = "from boot, also while you are logged out."
        return f"It runs {when}\nFollow it with: journalctl --user -fu {self.name}"

    def _stop(self) -> None:
        self._run("systemctl", "--user", "disable", "--now", self.path.name)


class Launchd(Service):
    remedy = "Run this in Terminal, as the user who is logged in at the Mac, without sudo."

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{name}.plist"
        self._log = Path.home() / "Library" / "Logs" / f"{name}.log"

    def definition(self, job: Job) -> bytes:
        return plistlib.dumps(
            {
                "Label": self.name,
                "ProgramArguments": job.command,
                "EnvironmentVariables": job.environment,
                "WorkingDirectory": str(job.folder),
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},
                "ThrottleInterval": RESTART_SECONDS,
                "ExitTimeOut": STOP_SECONDS,
                "Nice": NICENESS,
                "StandardOutPath": str(self._log),
                "StandardErrorPath": str(self._log),
            }
        )

    def _start(self) -> str:
        self._stop()
        self._run("launchctl", "bootstrap", f"gui/{os.getuid()}", self.path)
        return f"It runs while you are logged in.\nIts output goes to {self._log}"

    def _stop(self) -> None:
        with suppress(UserError):  # it is not loaded
            self._run("launchctl", "bootout", f"gui/{os.getuid()}", self.path)


class TaskScheduler(Service):
    """A task needs no administrator, and a Windows service would."""

    remedy = "Run this as the user who is logged in, and check that Task Scheduler is running."

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.path = Path(os.environ["LOCALAPPDATA"]) / "distro-swarm" / f"{name}.xml"
        self._log = self.path.with_suffix(".log")

    def definition(self, job: Job) -> bytes:
        user = escape(f"{os.environ['USERDOMAIN']}\\{os.environ['USERNAME']}")
        settings = [f"{name}={value}" for name, value in job.environment.items()]
        words = ["-P", "-m", "distro_peer.windowless", str(self._log), *settings, "--", *job.arguments]
        return f"""<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Principals>
    <Principal id="user"><UserId>{user}</UserId><LogonType>InteractiveToken</LogonType></Principal>
  </Principals>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
  </Settings>
  <Actions Context="user">
    <Exec>
      <Command>{escape(str(Path(sys.executable).with_name("pythonw.exe")))}</Command>
      <Arguments>{escape(subprocess.list2cmdline(words))}</Arguments>
      <WorkingDirectory>{escape(str(job.folder))}</WorkingDirectory>
    </Exec>
  </Actions>
</Task>
""".encode("utf-16")

    def _start(self) -> str:
        self._stop()
        self._run("schtasks", "/Create", "/TN", self.name, "/XML", self.path)
        self._run("schtasks", "/Run", "/TN", self.name)
        return f"It runs while you are logged in.\nIts output goes to {self._log}"

    def _stop(self) -> None:
        for action in (["/End"], ["/Delete", "/F"]):
            with suppress(UserError):  # it is not running, or not registered
                self._run("schtasks", *action, "/TN", self.name)


def service_named(name: str) -> Service:
    kinds: dict[str, type[Service]] = {"darwin": Launchd, "win32": TaskScheduler}
    return kinds.get(sys.platform, Systemd)(name)
