"""`distro-peer runs`: the runs in this user's homes, or those that a node knows."""

import argparse
from typing import TYPE_CHECKING, Any

from distro_swarm.console.flags import add_invite, add_json, add_transport, print_result
from distro_swarm.console.homes import Held, default_home, delete, held_runs, named
from distro_swarm.console.units import size
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.text import printable

if TYPE_CHECKING:
    from distro_swarm.protocol.changes import Successor

ROLES = ("peer", "bootstrap")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "runs",
        help="list your runs, or delete one",
        description="Lists the runs in this user's default homes, or those that a node knows.",
    )
    parser.add_argument("address", nargs="?", metavar="ADDR", help="ask that node")
    parser.add_argument("--delete", metavar="RUN", help="remove this machine's copy of a run, by name or id")
    parser.add_argument("--role", choices=ROLES, help="only your peers' homes, or only your bootstraps'")
    parser.add_argument("--force", action="store_true", help="delete a run that you founded, with its key")
    add_invite(parser)
    add_transport(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.address and args.delete:
        raise UserError("A node's runs cannot be deleted from here.", "Leave out the address.")
    held = [one for role in ROLES if args.role in (None, role) for one in held_runs(default_home(role))]
    if args.delete:
        if len({one.folder.name[0] for one in held if one.is_named(args.delete)}) > 1:
            raise UserError("Both a peer and a bootstrap of yours hold that run.", "Choose one with --role.")
        delete(one := named(held, args.delete), with_run_key=args.force)
        text = f"Deleted {printable(one.manifest.name)} ({one.short_id}). Your identity stays."
        print_result(args, text, "deleted", run=one.manifest.id.hex(), home=str(one.folder))
        return
    runs = [_known_to(args)] if args.address else list(map(_in_home, held))
    text = "\n".join(map(_lines, runs)) or "You have no runs. Join one with: distro-peer join ADDR"
    print_result(args, printable(text, keep="\n"), "runs", runs=runs)


def _fields(successor: "Successor | None") -> dict[str, str] | None:
    return {"run": successor.run.hex(), "address": successor.address} if successor else None


def _known_to(args: argparse.Namespace) -> dict[str, Any]:
    from distro_swarm.console.finding import ask
    from distro_swarm.node.launch import Network
    from distro_swarm.protocol.address import parse_addresses
    from distro_swarm.protocol.admission import Token

    token = Token.from_text(args.invite) if args.invite else None
    manifest, head, statuses = ask(
        Network(tuple(parse_addresses([args.address])), token=token, transport=args.transport)
    )
    return {
        "run": manifest.id.hex(),
        "name": manifest.name,
        "round": head.round,
        "rounds": statuses[0].rounds if statuses else manifest.rules.rounds,
        "successor": _fields(statuses[0].successor if statuses else None),
    }


def _in_home(held: Held) -> dict[str, Any]:
    from distro_swarm.console.finding import heard_successor
    from distro_swarm.ledger.standing import last_round
    from distro_swarm.node.resources.budget import disk_used
    from distro_swarm.store.home import open_home

    found = {"run": held.manifest.id.hex(), "name": held.manifest.name, "home": str(held.folder)}
    where = {"running": held.is_running, "bytes": disk_used(held.folder)}
    try:
        with open_home(held.folder, writing=False) as home:
            rounds = last_round(home.log.standing_at(round_ := home.log.last_round), held.manifest.rules)
        return (
            found
            | where
            | {"round": round_, "rounds": rounds, "successor": _fields(heard_successor(held.folder))}
        )
    except UserError as error:  # one damaged home must not hide the others
        return found | where | {"problem": error.cause}


def _lines(run: dict[str, Any]) -> str:
    progress = run.get("problem") or f"round {run['round']:,} of {run['rounds']:,}"
    lines = [
        f"{printable(run['name'])} ({run['run'][:8]}): {progress}{', running' * run.get('running', False)}"
    ]
    if "home" in run:
        lines.append(f"  {size(run['bytes'])} in {run['home']}")
    if successor := run.get("successor"):
        lines.append(f"  Its successor ({successor['run'][:8]}) is at {printable(successor['address'])}")
    return "\n".join(lines)
