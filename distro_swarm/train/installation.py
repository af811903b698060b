"""How this copy of distro-swarm was installed, and the commands that add to it or install another like it."""

import json
import platform
import re
import shlex
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

from packaging.requirements import Requirement

from ..protocol.errors import UserError

PROJECT = "distro-swarm"
PYTHONS = ">=3.11,<3.14"  # every dependency has wheels for these on every supported system

# uv's name for the build of PyTorch that suits each kind of machine. None is PyPI's own build.
# `auto` goes by the driver alone, and CUDA 12.6 is the last build with kernels for cards before Turing.
TORCH_BACKENDS = {"nvidia": "auto", "old_nvidia": "cu126", "amd": "rocm7.2", "apple": None, "cpu": "cpu"}


def _record(name: str) -> str:
    """A file that the installer wrote. A checkout's own egg-info can come first on the path, and has none."""
    return next(filter(None, (one.read_text(name) for one in distributions(name=PROJECT))), "")


def install_command(*arguments: str) -> str:
    """Installs into the running Python. A bare `pip` would miss the environment of a uv or pipx tool."""
    if _record("INSTALLER").strip() == "uv":
        words = ["uv", "pip", "install", "--python", sys.executable, *arguments]
    else:
        words = [sys.executable, "-m", "pip", "install", *arguments]
    if sys.platform == "win32":
        line = " ".join(word if re.fullmatch(r"[\w.:\\-]+", word) else f'"{word}"' for word in words)
        return f"& {line}" if line.startswith('"') else line  # PowerShell takes a quoted word for text
    return shlex.join(words)


def _needed(extra: str) -> dict[str, str]:
    """On this machine, with that extra: each package's name, and that name with the versions that will do."""
    declared = (Requirement(line) for one in distributions(name=PROJECT) for line in one.requires or ())
    wanted = (one for one in declared if not one.marker or one.marker.evaluate({"extra": extra}))
    needed: dict[str, str] = {}
    for one in wanted:
        needed.setdefault(one.name, f"{one.name}{one.specifier}")
    return needed


def extra_command(extra: str) -> str:
    """Names the extra's packages, since the project's own name would be looked up on PyPI."""
    anyway = _needed("")
    return install_command(*sorted(text for name, text in _needed(extra).items() if name not in anyway))


def torch_requirement() -> str:
    """For a remedy that installs PyTorch alone, which would else take a release that is too new."""
    return _needed("").get("torch", "torch")


def as_source(url: str) -> str | None:
    """The URL for a stranger's installer: with no password or token, and inert between a shell's quotes."""
    parts = urlsplit(url)
    if parts.query or parts.scheme.removeprefix("git+") not in ("https", "http", "file"):
        return None
    place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return quote(place + (f"#{parts.fragment}" if parts.fragment else ""), safe="%/:@+#=&[]")


def is_local(source: str) -> bool:
    return source.removeprefix("git+").startswith("file:")


def _published(checkout: Path) -> str | None:
    """The newest commit of a checkout that its origin has too."""

    def git(*arguments: str) -> str:
        command = ["git", f"--git-dir={checkout / '.git'}", *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10).strip()

    try:
        origin, commit = git("remote", "get-url", "origin"), git("merge-base", "HEAD", "origin/HEAD")
    except (OSError, subprocess.SubprocessError):
        return None
    return as_source(f"git+{origin}@{commit}")


def own_source() -> str | None:
    """Where this copy came from, pinned to its commit or hash where the installer noted one (PEP 610)."""
    origin = json.loads(_record("direct_url.json") or "{}")
    url = origin.get("url", "")
    if "vcs_info" in origin:
        return as_source(f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}")
    if "dir_info" in origin:
        return _published(Path(url2pathname(urlsplit(url).path))) or as_source(url)
    digest = origin.get("archive_info", {}).get("hashes", {}).get("sha256")
    return as_source(f"{url}#sha256={digest}" if digest else url)


def tool_commands(source: str, extras: list[str]) -> dict[str, str]:
    """For each kind of machine. Double quotes mean the same in sh and PowerShell."""
    requirement = f'"{PROJECT}[{",".join(extras)}] @ {source}"'
    return {
        machine: f'uv tool install --python "{PYTHONS}" {f"--torch-backend {backend} " if backend else ""}'
        + requirement
        for machine, backend in TORCH_BACKENDS.items()
    }


def check_platform() -> None:
    """pyproject.toml leaves out what cannot be installed on these, so that this is what their users see."""
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        raise UserError(
            "This Python is for Intel Macs, and PyTorch has no recent release for them.",
            "On an Intel Mac, use Linux. On Apple silicon, reinstall with a Python for arm64.",
        )
    if sys.platform == "win32" and sys.version_info >= (3, 14):
        raise UserError(
            "On Windows, the network library has no build for Python 3.14 or newer.",
            "Reinstall with Python 3.13, as in: uv tool install --python 3.13 ...",
        )
