"""`distro-bootstrap invite`, `revoke`, `pause`, `resume`, `extend` and `end`."""

import argparse

from distro_swarm.console.flags import add_home, add_json, print_result, short_name
from distro_swarm.console.units import seconds, whole_number
from distro_swarm.protocol.limits import MAX_ROUNDS

_COMMANDS = {
    "invite": "print a token that admits one peer to an invite-only run",
    "revoke": "remove a peer, by its invitation's name or its peer id",
    "pause": "stop the run until it is resumed",
    "resume": "go on with a paused run",
    "extend": "add rounds, to a finished run too",
    "end": "make the next round the last",
}


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for command, summary in _COMMANDS.items():
        parser = commands.add_parser(command, help=summary, description=f"{summary.capitalize()}.")
        if command in ("invite", "revoke"):
            parser.add_argument("name", type=short_name, metavar="NAME")
        elif command == "extend":
            parser.add_argument(
                "rounds", type=whole_number(1, MAX_ROUNDS), metavar="ROUNDS", help="how many more"
            )
        if command != "invite":
            parser.add_argument(
                "--wait",
                type=seconds(0, 10**8),
                metavar="SECONDS",
                help="how long to wait for the order to take effect (default: three rounds)",
            )
        add_home(parser, "bootstrap")
        add_json(parser)
        parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.governing import await_order, invite, revoke, steer

    if args.command == "invite":
        token = invite(args.home, args.name).to_text()
        print_result(args, token, "invitation", name=args.name, token=token)
        return
    if args.command == "revoke":
        order = revoke(args.home, args.name)
    else:
        order = steer(args.home, args.command, getattr(args, "rounds", 0))
    if not args.json:
        print(f"Signed order {order.sequence}. It stands even if you stop this command.", flush=True)
    reason = await_order(args.home, order, args.wait)
    pending = reason and f"It is not applied yet: {reason}; it says whether the order takes effect."
    text = pending or "It has taken effect."
    print_result(args, text, "order", kind=order.kind, sequence=order.sequence, applied=not pending)
