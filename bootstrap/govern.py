"""`distro-bootstrap invite`, `revoke`, `pause`, `resume`, `extend` and `end`."""

import argparse
import json

from distro_swarm.console.flags import add_home, add_json, short_name, whole_number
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
        add_home(parser, "bootstrap")
        add_json(parser)
        parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.governing import invite, revoke, steer

    if args.command == "invite":
        token = invite(args.home, args.name).to_text()
        print(json.dumps({"event": "invitation", "name": args.name, "token": token}) if args.json else token)
        return
    if args.command == "revoke":
        order = revoke(args.home, args.name)
    else:
        order = steer(args.home, args.command, getattr(args, "rounds", 0))
    if args.json:
        print(json.dumps({"event": "order", "kind": order.kind, "sequence": order.sequence}))
    else:
        print(
            f"Signed order {order.sequence}. The bootstrap in this home passes it on while it runs, "
            "and it takes effect with the next round that a peer trains."
        )
