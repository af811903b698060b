"""`distro-peer join`: train in a run until it ends."""

import argparse
from pathlib import Path

from distro_swarm.console.flags import add_device, add_home, add_json, add_network
from distro_swarm.console.watching import add_watching, watchers_from
from distro_swarm.protocol.errors import UserError


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "join",
        help="train in a run",
        description="Joins a run through any of its nodes and trains until it ends. Ctrl-C is always safe.",
    )
    parser.add_argument(
        "addresses", nargs="*", metavar="ADDR", help="leave it out to return to this home's run"
    )
    parser.add_argument("--data", type=Path, metavar="PATH", help="your own data, in a run with private data")
    add_device(parser)
    add_home(parser)
    add_network(parser, "a free port on every interface")
    add_watching(parser, "peer")
    add_json(parser)
    parser.set_defaults(run=run, interrupted_status=0)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.output import output_for
    from distro_swarm.console.serving import network_from, opened, serve
    from distro_swarm.node.launch import build_node, place
    from distro_swarm.node.profile import Profile

    network = network_from(args, args.addresses)
    if args.data and not args.data.exists():
        raise UserError(f"There is no file or folder {args.data}.", "Check the path given to --data.")
    with opened(args.home) as home:
        if not (network.seeds or home.manifest):
            raise UserError("No address was given.", "Ask the run's host for its `distro-peer join` line.")
        place(home, network, is_bootstrap=False)  # a busy port should not wait for torch to load
        from distro_swarm.node.model_worker import ModelWorker
        from distro_swarm.train.device import pick_device

        worker = ModelWorker(pick_device(args.device), home, args.threads, args.data)
        profile = Profile(trains=True, name=args.name, seeds=network.seeds)
        with output_for(as_json=args.json, trains=True) as output:
            node = build_node(home, network, profile, worker, output.report)
            node.watchers = watchers_from(args)
            serve(node)
