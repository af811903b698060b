"""`distro-peer verify`: replay and check a home's log."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from distro_swarm.console.flags import add_home, add_json


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "verify",
        help="replay this home's log and check it all",
        description="Checks every signature, rule and payload in this home's log, and replays it.",
    )
    parser.add_argument("--device", default="cpu", help="auto, cpu, cuda[:N] or mps (default: cpu)")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every peer's credit to this new file")
    add_home(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.bars import showing_progress
    from distro_swarm.console.credit_table import write_credits
    from distro_swarm.console.new_files import check_new
    from distro_swarm.node.replay import verify

    check_new(args.csv, "--csv")
    with showing_progress() as progress:
        found = verify(args.home, args.device, progress)
    if args.csv:
        write_credits(args.csv, found.credits)
    if args.json:
        print(json.dumps({"event": "verified", **asdict(found)}))
        return
    start = (
        "the run's first weights (round 0)"
        if found.start == 0
        else f"the checkpoint of round {found.start:,}"
    )
    print(f"Replayed {found.updates:,} updates, starting from {start}. Everything checks out.")
    print(f"Round {found.round:,} has seal {found.seal[:16]} and weights {found.state}.")
    print(
        f"{len(found.credits):,} peers have credit, for {sum(row.tokens for row in found.credits):,} tokens."
    )
    for one in found.rollbacks:
        verdict = (
            "which the replay confirms"
            if one.confirmed
            else "on the host's word: this home cannot confirm them"
        )
        print(f"Round {one.round:,} went back to the weights of round {one.to:,}, {verdict}.")
    if found.start:
        print("Earlier rounds are not in this home; a bootstrap's home keeps them.")
    for peer in found.disagreeing:
        print(f"Note: {peer} at times reported other weights than the log gives.")
