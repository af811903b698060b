"""`distro-peer demo`: a whole swarm on this machine."""

import argparse
import json
import shutil
import signal
import tempfile
from pathlib import Path

from distro_swarm.console.flags import add_json, add_log_level, add_number
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.text import printable


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "demo",
        help="run a whole swarm on this machine",
        description="Starts a bootstrap and some peers on loopback, and trains on Python's standard library.",
    )
    add_number(parser, "--peers", 1, 64, default=3, help="default: %(default)s")
    add_number(parser, "--rounds", 1, 10**6, default=250, help="default: %(default)s")
    parser.add_argument("--home", type=Path, metavar="DIR", help="keep the nodes' homes in this new folder")
    add_log_level(parser)
    add_json(parser)
    parser.set_defaults(run=run, interrupted_status=0)


def run(args: argparse.Namespace) -> int:
    from distro_swarm.console.demo import run_demo
    from distro_swarm.console.output import output_for

    folder = args.home.expanduser() if args.home else Path(tempfile.mkdtemp(prefix="distro-demo-"))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder.", "Give the demo a new --home, or none.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with output_for(as_json=args.json, trains=None) as output:
            result = run_demo(folder, args.peers, args.rounds, args.log_level, output.report)
    finally:
        if not args.home:
            shutil.rmtree(folder, ignore_errors=True)
    if args.json:
        print(json.dumps({"event": "demo", **vars(result)}))
    else:
        states = sorted({state[:16] for state in result.states})
        print(f"\nHeld-out loss   {result.held_out_loss:.3f}, from {result.first_loss:.3f} in round 1")
        print(result.describe_traffic())
        verdict = f"all {args.peers} match, bit for bit" if result.replicas_match else "DO NOT match"
        print(f"Replicas        {verdict} ({', '.join(states)})")
        print("\nThe model writes:\n" + printable(result.sample, keep="\n\t"))
    return 0 if result.replicas_match else 1
