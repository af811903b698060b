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
from .homes import chosen_home
from .settings import UsageError, fill_in


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: object) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"See {self.prog} --help.")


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
    typed, args = sys.argv[1:] if argv is None else argv, argparse.Namespace()
    try:
        if "run" not in parser.parse_args(typed, args):
            parser.print_help()
            return 2
        check_platform()
        if first := commands.choices[args.command].get_default(
            "home"
        ):  # only a node takes the other settings
            node_parser = commands.choices.get("join") or commands.choices["host"]
            fill_in(args, typed, node_parser, name.split("-")[1], () if "config" in args else ["home"])
            if args.home != first and args.run_name:
                raise UserError(
                    f"--run chooses among the default homes, and {args.home} was named.", "Give only one."
                )
            if args.home == first and "config" not in args:  # a node also goes by its address or run file
                args.home = chosen_home(first, args.run_name)
        return int(args.run(args) or 0)
    except UsageError as error:
        parser.exit(2, f"Error: {printable(error.cause)}\n{error.remedy}\n")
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
