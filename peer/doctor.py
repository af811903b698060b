"""`distro-peer doctor`: can this machine take part?"""

import argparse
import json
from dataclasses import asdict

from distro_swarm.console.flags import add_device, add_home, add_invite, add_json
from distro_swarm.protocol.text import printable


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine",
        description="Checks the GPU, torch build, memory, disk and network, for a run if you name one.",
    )
    parser.add_argument("addresses", nargs="*", default=[], metavar="ADDR")
    add_device(parser)
    add_home(parser)
    add_invite(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from distro_swarm.console.checkup import examine
    from distro_swarm.protocol.address import parse_addresses
    from distro_swarm.protocol.admission import Token

    failed, token = False, Token.from_text(args.invite) if args.invite else None
    for finding in examine(
        parse_addresses(args.addresses) if args.addresses else [], args.device, args.home, token
    ):
        failed |= finding.verdict == "failed"
        if args.json:
            print(json.dumps({"event": "check", **asdict(finding)}), flush=True)
        else:
            print(f"{finding.verdict:8}{finding.check:9}{printable(finding.message)}", flush=True)
            if finding.remedy:
                print(" " * 17 + printable(finding.remedy))
    return int(failed)
