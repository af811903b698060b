"""`distro-peer export`: the newest weights in a home, as a model folder."""

import argparse
import json
from pathlib import Path

from distro_swarm.console.flags import add_home, add_json
from distro_swarm.protocol.text import printable


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "export",
        help="write the newest weights as a Hugging Face model folder",
        description="Writes the newest weights in this home as a transformers or diffusers folder.",
    )
    parser.add_argument("folder", type=Path, metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="your private data, if the model has batch norms to measure"
    )
    add_home(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.train.export.folders import check_unused

    check_unused(args.folder)
    from distro_swarm.node.replay import open_newest

    learner, round = open_newest(args.home, private_data=args.data)
    learner.export(args.folder)
    if args.json:
        state = learner.checksum().hex()
        print(json.dumps({"event": "exported", "round": round, "state": state, "folder": str(args.folder)}))
    else:
        print(f"Wrote the weights of round {round} to {printable(str(args.folder))}.")
