"""`distro-peer doctor`: can this machine take part?"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from distro_swarm.console.flags import add_device, add_home, add_invite, add_json
from distro_swarm.console.new_files import check_new, creating
from distro_swarm.console.settings import join_settings
from distro_swarm.console.units import parse_rate
from distro_swarm.protocol.text import printable


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine",
        description="Checks the GPU, torch build, memory, disk and network, for a run if you name one.",
    )
    parser.add_argument("addresses", nargs="*", default=[], metavar="ADDR", help="any node of a run")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also write what a bug report needs to this new file"
    )
    parser.add_argument(
        "--upload", type=parse_rate, default="10Mbit", metavar="RATE", help="your link's (default: 10Mbit)"
    )
    add_device(parser)
    add_home(parser)
    add_invite(parser)
    add_json(parser)
    parser.set_defaults(run=run, join_parser=commands.choices["join"])


def run(args: argparse.Namespace) -> int:
    check_new(args.report, "--report")
    from distro_swarm.console.bug_report import bug_report
    from distro_swarm.console.checkup import examine
    from distro_swarm.protocol.address import parse_addresses
    from distro_swarm.protocol.admission import Token

    findings, token = [], Token.from_text(args.invite) if args.invite else None
    for finding in examine(
        parse_addresses(args.addresses) if args.addresses else [], args.device, args.home, token, args.upload
    ):
        findings.append(finding)
        if args.json:
            print(json.dumps({"event": "check", **asdict(finding)}), flush=True)
        else:
            print(f"{finding.verdict:8}{finding.check:9}{printable(finding.message)}", flush=True)
            if finding.remedy:
                print(" " * 17 + printable(finding.remedy))
    if args.report:
        report = bug_report(args.home, findings, args.join_parser, join_settings(args.join_parser, []))
        with creating(args.report, "--report") as file:
            print(report, file=file)
        if not args.json:
            print(f"Wrote {printable(str(args.report))}. Look it over before you share it.")
    return any(finding.verdict == "failed" for finding in findings)
