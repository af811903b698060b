"""What `doctor --report` writes. It is made to be posted in public, so each part names what it lets in."""

import argparse
import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

import msgspec

from ..protocol.admission import TOKEN_PREFIX
from ..protocol.errors import UserError
from ..store.home import open_home
from .checkup import Finding
from .diagnostics import LOG_FILE

REPORT_VERSION = 1
LEFT_OUT = "(left out)"

_PACKAGES = r"distro.swarm|torch|triton|numba|numpy|hivemind|libp2p|msgspec|transformers|peft|diffusers"
_SHOWN_SETTINGS = r"device|threads|kernels|transport|hub|wait|hours|no_port_map|log_level|max_\w+"
_TOKEN = rf"{TOKEN_PREFIX}[A-Za-z0-9]{{40,}}"
_HOST = (
    r"(?:(?<=/ip[46]/)|(?<=/dns/)|(?<=/dns[46]/))[^/\s]+"  # in a multiaddr
    r"|(?:\[[\da-f:.]+\]|\b[\w-]{1,63}(?:\.[\w-]{1,63}){1,8})(?=:\d)"  # before a port
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[\da-f]{0,4}:){3,7}[\da-f]{1,4}\b"
)
_RECORD = r"\d{4}-\S+ [A-Z]+ ([\w.]+): (Stopped: )?"
_TRACEBACK = r'\s+(Traceback |File ".*", line \d+, in \S+$|[\w.]+(Error|Exception)\b)'


def _log_lines(home: Path) -> Iterator[str]:
    """What the training code says, and any error's message, may quote private data."""
    for path in (home / f"{LOG_FILE}.1", home / LOG_FILE):
        if not os.access(path, os.R_OK):
            continue
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
            if record := re.match(_RECORD, line):
                may_quote_data = record[1].startswith("distro_swarm.train") or record[2]
                yield record[0] + LEFT_OUT if may_quote_data else line
            elif traceback := re.match(_TRACEBACK, line):
                yield traceback[0]


def _run_facts(folder: Path) -> object:
    try:
        with open_home(folder, writing=False) as home:
            manifest = home.manifest
            assert manifest is not None
            return {
                "id": manifest.id.hex(),
                "rules": msgspec.structs.asdict(manifest.rules),
                "optimizer": manifest.optimizer,
                "parameters": manifest.parameters,
                "payload_bytes": manifest.payload_bytes,
                "shards": len(manifest.shards),
                "round": home.log.last_round,
                "checkpoints": [kept.checkpoint.round for kept in home.log.checkpoints()],
            }
    except UserError as error:
        return error.cause


def _settings(parser: argparse.ArgumentParser, settings: argparse.Namespace) -> dict[str, str]:
    """Those that are not at their default."""
    return {
        name: str(value) if re.fullmatch(_SHOWN_SETTINGS, name) else LEFT_OUT
        for name, value in vars(settings).items()
        if name != "run" and value != parser.get_default(name)
    }


def _without_secrets(value: object, data: Path | None) -> object:
    match value:
        case dict():
            return {key: _without_secrets(one, data) for key, one in value.items()}
        case list():
            return [_without_secrets(one, data) for one in value]
        case str():
            own_data = rf"{re.escape(str(data))}.*|" if data else ""
            value = re.sub(f"{own_data}{_TOKEN}|{_HOST}", LEFT_OUT, value)
            return re.sub(rf"{re.escape(os.path.expanduser('~'))}\b", "~", value)  # noqa: PTH111
    return value


def bug_report(
    home: Path,
    findings: Sequence[Finding],
    join_parser: argparse.ArgumentParser,
    settings: argparse.Namespace,
) -> str:
    packages = {one.name: one.version for one in distributions() if re.fullmatch(_PACKAGES, one.name or "")}
    details = {
        "checks": [asdict(finding) for finding in findings],
        "settings": _settings(join_parser, settings),
        "run": _run_facts(home),
        "log": list(_log_lines(home.expanduser())),
    }
    versions = {"python": platform.python_version(), "system": platform.platform(), **packages}
    report = {"version": REPORT_VERSION, "versions": versions}
    report |= {name: _without_secrets(part, settings.data) for name, part in details.items()}
    return msgspec.json.format(msgspec.json.encode(report).decode())
