"""`distro-peer status`: how a run is going, as one of its nodes sees it."""

import argparse
import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distro_swarm.console.flags import add_home, add_invite, add_json, add_transport
from distro_swarm.console.units import size
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.text import printable

if TYPE_CHECKING:
    from distro_swarm.protocol.admission import Token

LISTED = 20
_NODE_FIELDS = ("name", "role", "device", "activity", "tokens_per_second")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "status", help="show how a run is going", description="Asks a node about its run, without joining."
    )
    parser.add_argument("addresses", nargs="+", metavar="ADDR", help="any node of the run")
    add_invite(parser)
    add_home(parser, "bootstrap")  # in which the host needs no invitation
    add_transport(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def _hosts_token(folder: Path) -> "Token | None":
    from distro_swarm.protocol.admission import Token
    from distro_swarm.store.home import open_home

    with suppress(UserError), open_home(folder, writing=False) as home:
        if home.manifest and home.is_founder:
            return Token.issue(home.manifest, home.run_key(), "host", secrets.token_bytes(32))
    return None


def run(args: argparse.Namespace) -> None:
    import asyncio

    from distro_swarm.console.descriptions import describe_needs
    from distro_swarm.node.resources.budget import needs_of
    from distro_swarm.protocol.address import parse_addresses
    from distro_swarm.protocol.admission import Token
    from distro_swarm.protocol.identity import peer_id
    from distro_swarm.transport.first_contact import TurnedAway, enquire

    token = Token.from_text(args.invite) if args.invite else None
    seeds = parse_addresses(args.addresses)
    try:
        manifest, head, statuses = asyncio.run(enquire(seeds, token, args.transport))
    except TurnedAway:
        if token or not (token := _hosts_token(args.home)):
            raise
        manifest, head, statuses = asyncio.run(enquire(seeds, token, args.transport))
    rounds = statuses[0].rounds if statuses else manifest.rules.rounds
    measured = max((status.held_out for status in statuses if status.held_out), default=None)
    nodes: list[dict[str, Any]] = [
        {"peer_id": peer_id(status.author), **{name: getattr(status, name) for name in _NODE_FIELDS}}
        for status in statuses
    ]
    if args.json:
        run_ = {"run": manifest.id.hex(), "name": manifest.name, "parameters": manifest.parameters}
        progress = {"round": head.round, "rounds": rounds, "updates": head.updates}
        held_out = measured and {"round": measured[0], "loss": measured[1]}
        print(json.dumps({"event": "status", **run_, **progress, "held_out": held_out, "nodes": nodes}))
        return
    print(f"Run {printable(manifest.name)} ({manifest.id.hex()[:8]}): {manifest.parameters:,} parameters")
    print(f"Round {head.round:,} of {rounds:,}")
    print(f"{head.updates:,} updates so far, of {size(manifest.payload_bytes)} each")
    print(describe_needs(needs_of(manifest, trains=True)))
    print("\nThis node and its neighbours, by their own account:")
    if measured:
        print(f"  Held-out loss {measured[1]:.4f} at round {measured[0]:,}")
    for node in nodes[:LISTED]:
        speed = f"{node['tokens_per_second']:,.0f} tokens/s" if node["tokens_per_second"] else ""
        name = f"{node['peer_id'][-6:]} {printable(node['name'])}"  # two may have one name
        print(f"  {name:27} {node['activity']:12} {printable(node['device']):24} {speed}".rstrip())
    if len(nodes) > LISTED:
        print(f"  and {len(nodes) - LISTED} more")
