"""Fills in the flags that were not typed: from the environment, and else from the config file."""

import argparse
import difflib
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

from ..protocol.errors import UserError
from ..protocol.limits import KIB
from ..protocol.written import decoded, with_plain_keys

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 64 * KIB
SECTIONS = ("peer", "bootstrap")
_POSITIONAL = ("address", "run_file")
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class UsageError(UserError):
    """What a command's parser raises where argparse would exit."""


def default_config() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "distro-swarm" / "config.toml"


def _read(path: Path, section: str) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over {MAX_CONFIG_BYTES // KIB} KiB")
        document = with_plain_keys(path, tomllib.loads(decoded(path, raw)))
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.", "Check --config.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not a valid config file: {error}.",
            r"""Write lines like max_upload = "5Mbit", hub = true or home = 'C:\swarm'.""",
        ) from None
    if str(document.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(f"{path} is not of version {CONFIG_VERSION}.", "Upgrade distro-swarm.")
    for name, table in document.items():
        if name not in SECTIONS or not isinstance(table, dict):
            raise UserError(
                f"{path}: {name!r} is not a section.", "Put settings under [peer] or [bootstrap]."
            )
    table = document.get(section, {})
    assert isinstance(table, dict)
    return _with_usual_names(path, with_plain_keys(path, table))


def _truth(value: object) -> bool | None:
    return _TRUTH.get(str(value).strip().lower())


def _with_usual_names(path: Path, table: dict[str, object]) -> dict[str, object]:
    for other, usual in (("addresses", "address"), ("port_map", "no_port_map")):
        if other in table:
            if usual in table:
                raise UserError(f"{path} sets both {other} and {usual}.", "Remove one.")
            value = table.pop(other)
            is_negated = other == "port_map" and _truth(value) is not None
            table[usual] = not _truth(value) if is_negated else value
    return table


def _as_typed(name: str, value: object) -> str:
    """A TOML value as it would follow the flag."""
    match name, value:
        case ("hub", _) | ("dashboard", bool()) if _truth(value) is not None:
            return "on" if _truth(value) else "off"
        case "listen", str() | int() if str(value).isdecimal():
            return f":{value}"
        case "hours" | "device", list(parts) if all(isinstance(part, str) for part in parts):
            return ",".join(parts)
        case _, bool():
            raise ValueError("it takes a value, not true or false")
        case _, float(number) if number.is_integer():
            return str(int(number))
        case _, str() | int() | float() if value != "--":  # argparse would drop that one
            return str(value)
    raise ValueError("write one value, in quotes")


def _parsed(parser: argparse.ArgumentParser, name: str, value: object) -> object:
    """What the parser makes of the setting when it is typed as a flag."""
    attribute = _attribute(name)
    default = parser.get_default(attribute)
    if default is False:
        if (truth := _truth(value)) is None:
            raise ValueError("write true or false")
        return truth
    if value is False and not default and name != "hub":
        return default
    results = []
    for one in value if isinstance(value, list) and isinstance(default, list) else [value]:
        text = _as_typed(name, one)
        words = ["--", text] if name in _POSITIONAL else [f"{_flag(name)}={text}"]
        results.append(getattr(parser.parse_args(words), attribute))
        if isinstance(results[-1], Path) and min(text) < " ":
            raise ValueError("in double quotes a backslash is an escape; use single quotes")
    return [one for [one] in results] if isinstance(default, list) else results[0]


def _attribute(name: str) -> str:
    return "addresses" if name == "address" else name


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting_names(parser: argparse.ArgumentParser) -> list[str]:
    """As the config file writes them."""
    names = vars(parser.parse_args([])).keys() - {"config", "run", "run_name", "interrupted_status"}
    return sorted("address" if name == "addresses" else name for name in names)


def fill_in(
    args: argparse.Namespace,
    typed: Sequence[str],
    parser: argparse.ArgumentParser,
    section: str,
    only: Sequence[str] = (),
) -> None:
    """`parser` is that of the command that runs a node, whose flags are the settings."""
    chosen = getattr(args, "config", None) or os.environ.get("DISTRO_CONFIG")
    path = Path(os.path.expanduser(chosen or default_config()))  # noqa: PTH111 (Path's raises without a home)
    table = _read(path, section) if chosen or os.access(path, os.F_OK) else {}
    known = setting_names(parser)
    for name in sorted(table.keys() - known):
        close = difflib.get_close_matches(name, known, n=1)
        raise UserError(
            f"{path}: [{section}] has no setting {name!r}.",
            f"Did you mean {close[0]}?" if close else "Settings are named like the flags in --help.",
        )
    flags = {word.partition("=")[0] for word in typed}
    for name in only or known:
        if _flag(name) in flags or (name in _POSITIONAL and getattr(args, _attribute(name))):
            continue
        variable = f"DISTRO_{name.upper()}"
        source, value = (
            (variable, os.environ[variable]) if os.environ.get(variable) else (path, table.get(name))
        )
        if value in (None, "", []):
            continue
        try:
            value = _parsed(parser, name, value)
        except (UsageError, ValueError) as error:
            reason = error.args[0].removeprefix(f"argument {_flag(name)}: ")
            raise UserError(
                f"{source}: {name} is not valid: {reason}.", "Correct it, or leave it out."
            ) from None
        if isinstance(value, Path):
            value = (path.parent if source is path else Path()) / os.path.expanduser(value)  # noqa: PTH111
        setattr(args, _attribute(name), value)


def join_settings(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """The settings that `distro-peer join` would have, given its parser and these arguments."""
    fill_in(settings := parser.parse_args(words), words, parser, "peer")
    return settings
