"""How a command starts and ends: its parser, its errors and Ctrl-C."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from .. import __version__
from ..protocol.errors import UserError
from ..protocol.text import printable
from ..train.installation import check_platform
from .settings import fill_in, settable


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: object) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {printable(message)}\nSee {self.prog} --help.\n")


def _fill_in_settings(
    args: argparse.Namespace, typed: Sequence[str], commands: dict[str, argparse.ArgumentParser], section: str
) -> None:
    """The command that runs a node takes every setting. The others take only its home."""
    everything = next(settable(one) for one in commands.values() if "max_disk" in settable(one))
    if "config" in args:
        fill_in(args, typed, everything, section, list(everything))
    elif (home := settable(commands[args.command]).get("home")) and home.default:
        fill_in(args, typed, {"home": home}, section, list(everything))


def run_program(
    name: str, description: str, examples: str, modules: Sequence[ModuleType], argv: Sequence[str] | None
) -> int:
    """Each module has `register(commands)`, which sets its `run(args)` as a default."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name must not crash an ASCII terminal
    parser: argparse.ArgumentParser = _Parser(
        prog=name, description=description, epilog=f"examples:\n{examples}"
    )
    parser.add_argument("--version", action="version", version=f"distro-swarm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for module in modules:
        module.register(commands)
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help()
        return 2
    try:
        check_platform()
        _fill_in_settings(args, sys.argv[1:] if argv is None else argv, commands.choices, name.split("-")[1])
        return int(args.run(args) or 0)
    except UserError as error:
        if getattr(args, "json", False):
            print(json.dumps({"event": "error", "cause": error.cause, "remedy": error.remedy}), flush=True)
        print(f"Error: {printable(error.cause)}\n{printable(error.remedy)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return int(getattr(args, "interrupted_status", 130))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the final flush would fail too
        return 1
