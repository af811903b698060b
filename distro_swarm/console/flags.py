"""Flags that several commands take."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..protocol.limits import MAX_NAME_CHARS
from .homes import default_home
from .settings import default_config
from .units import parse_rate, parse_size, seconds, whole_number
from .watching import add_watching


def one_of(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (name := text.strip().lower()) not in names:
            raise argparse.ArgumentTypeError(f"{text[:40]!r} is not one of {', '.join(names)}")
        return name

    return parse


def short_name(text: str) -> str:
    if len(text) > MAX_NAME_CHARS:
        raise argparse.ArgumentTypeError(f"use at most {MAX_NAME_CHARS} characters")
    return text.encode(errors="replace").decode()


def _web_folder(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text := text.strip()):
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not an address such as https://HOST/FOLDER/")
    return text


def add_home(parser: argparse.ArgumentParser, role: str = "peer") -> None:
    parser.add_argument(
        "--home",
        type=Path,
        metavar="DIR",
        default=default_home(role),
        help="where this node keeps its identity, log and weights (default: %(default)s, or beside it)",
    )
    parser.add_argument("--run", dest="run_name", metavar="NAME", help="which of your runs, by name or id")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def print_result(args: argparse.Namespace, text: str, event: str, /, **fields: object) -> None:
    """With --json the event, and else the text."""
    print(json.dumps({"event": event, **fields}) if args.json else text)


def add_number(parser: argparse._ActionsContainer, flag: str, lowest: int, highest: int, **more: Any) -> None:
    more.setdefault("metavar", "N")
    parser.add_argument(flag, type=whole_number(lowest, highest), **more)


def add_device(parser: argparse.ArgumentParser, more: str = "") -> None:
    parser.add_argument("--device", default="auto", help=f"auto, cpu, cuda[:N] or mps{more} (default: auto)")
    add_number(parser, "--threads", 1, 1024, help="CPU threads (default: fits the model)")


def add_invite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--invite", metavar="TOKEN", help="from the host of an invite-only run")


def add_transport(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--transport",
        type=one_of("hivemind", "libp2p"),
        metavar="NAME",
        help="hivemind or libp2p (default: hivemind, where it is installed)",
    )


def add_log_level(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-level",
        type=one_of("debug", "info", "warning"),
        default="info",
        metavar="LEVEL",
        help="debug, info or warning: how much goes into diagnostic.log in the home (default: %(default)s)",
    )


def add_node(parser: argparse.ArgumentParser, role: str, listen_help: str) -> argparse._ArgumentGroup:
    """The flags of a command that runs a node. Returns the group of its limits."""
    add_home(parser, role)
    add_invite(parser)
    add_transport(parser)
    parser.add_argument(
        "--hub",
        type=one_of("on", "off", "auto"),
        metavar="WHEN",
        help="on, off or auto: stream every update to home peers (auto: a bootstrap with no --max-upload)",
    )
    parser.add_argument("--name", type=short_name, default="", help="how others see this node")
    parser.add_argument("--listen", metavar="HOST:PORT", help=f"port 0 picks one (default: {listen_help})")
    parser.add_argument(
        "--announce",
        metavar="HOST:PORT",
        action="append",
        default=[],
        help="where others reach this node, if that is a forwarded port or a DNS name",
    )
    parser.add_argument(
        "--wait",
        type=seconds(0, 10**8),
        default=90,
        metavar="SECONDS",
        help="how long a first join keeps trying an unreachable address (default: %(default)s)",
    )
    parser.add_argument(
        "--use-hugging-face",
        action="store_true",
        help="download a fine-tune's base model from the Hugging Face Hub, and not from other nodes",
    )
    parser.add_argument(
        "--allow-source",
        type=_web_folder,
        metavar="URL",
        action="append",
        default=[],
        help="fetch the run's data from under this address, if its host names files there",
    )
    parser.add_argument("--no-port-map", action="store_true", help="do not ask the router to open a port")
    add_watching(parser, role)
    add_log_level(parser)
    add_json(parser)
    parser.add_argument("--config", metavar="FILE", help=f"settings, as TOML (default: {default_config()})")
    group = parser.add_argument_group("limits")
    group.add_argument("--max-upload", type=parse_rate, metavar="RATE", help="such as 5Mbit or 1MB/s")
    group.add_argument("--max-download", type=parse_rate, metavar="RATE", help="likewise")
    group.add_argument("--max-disk", type=parse_size, metavar="SIZE", help="such as 20GB")
    return group
