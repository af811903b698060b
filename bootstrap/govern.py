"""`distro-bootstrap invite`, `revoke`, `pause`, `resume`, `extend` and `end`."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from distro_swarm.console.flags import add_home, add_json, print_result, short_name
from distro_swarm.console.units import seconds, whole_number
from distro_swarm.protocol.limits import MAX_ROUNDS

if TYPE_CHECKING:
    from distro_swarm.protocol.standing import Order

_COMMANDS = {
    "invite": "print a token that admits one peer to an invite-only run",
    "revoke": "remove a peer, by its invitation's name or its peer id",
    "pause": "stop the run until it is resumed",
    "resume": "go on with a paused run",
    "extend": "add rounds, to a finished run too",
    "end": "make the next round the last",
}


def add_order(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
    command: str,
    summary: str,
    run: Callable[[argparse.Namespace], None],
    *,
    waits: bool = True,
    epilog: str | None = None,
) -> argparse.ArgumentParser:
    parser = commands.add_parser(command, help=summary, description=f"{summary.capitalize()}.", epilog=epilog)
    if waits:
        parser.add_argument(
            "--wait",
            type=seconds(0, 10**8),
            metavar="SECONDS",
            help="how long to wait for the order to take effect (default: three rounds)",
        )
    add_home(parser, "bootstrap")
    add_json(parser)
    parser.set_defaults(run=run)
    return parser


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for command, summary in _COMMANDS.items():
        parser = add_order(commands, command, summary, run, waits=command != "invite")
        if command in ("invite", "revoke"):
            parser.add_argument("name", type=short_name, metavar="NAME")
        elif command == "extend":
            parser.add_argument(
                "rounds", type=whole_number(1, MAX_ROUNDS), metavar="ROUNDS", help="how many more"
            )


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.governing import invite, revoke, steer

    if args.command == "invite":
        token = invite(args.home, args.name).to_text()
        print_result(args, token, "invitation", name=args.name, token=token)
    elif args.command == "revoke":
        report_order(args, revoke(args.home, args.name))
    else:
        report_order(args, steer(args.home, args.command, getattr(args, "rounds", 0)))


def report_order(args: argparse.Namespace, order: "Order", advice: str = "") -> None:
    from distro_swarm.console.governing import await_order

    if not args.json:
        print(f"Signed order {order.sequence}. It stands even if you stop this command.", flush=True)
    round_, reason = await_order(args.home, order, args.wait)
    text = "It has taken effect" + (f", in round {round_:,}." if round_ else ".")
    if reason:
        text = f"It is not applied yet: {reason}; it says whether the order takes effect."
    fields = {"kind": order.kind, "sequence": order.sequence, "number": order.sequence, "round": round_}
    print_result(args, f"{text} {advice}".strip(), "order", **fields, applied=not reason)
