"""`distro-bootstrap host`: be a run's entry point, relay and archive."""

import argparse
import sys
from functools import partial
from pathlib import Path

from distro_swarm.console.flags import add_node
from distro_swarm.console.homes import default_home, home_to_found
from distro_swarm.console.watching import watch_from
from distro_swarm.protocol.errors import UserError


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "host",
        help="serve a run",
        description="Builds the run on first use, prints the join line, and serves until stopped.",
    )
    parser.add_argument(
        "run_file",
        type=Path,
        nargs="?",
        metavar="RUN.toml",
        help="leave it out to serve this home's run again",
    )
    parser.add_argument(
        "--join", nargs="+", default=[], metavar="ADDR", help="serve a run that exists already"
    )
    evaluating = parser.add_argument_group("as an evaluator")
    evaluating.add_argument(
        "--evaluate", action="store_true", help="run the run's benchmarks and prompts at its checkpoints"
    )
    evaluating.add_argument("--device", default="auto", help="auto, cpu, cuda[:N] or mps (default: auto)")
    evaluating.add_argument(
        "--tasks-from", type=Path, metavar="DIR", help="a folder with lm-eval tasks of your own"
    )
    add_node(parser, "bootstrap", "0.0.0.0:31337")
    parser.set_defaults(run=run, interrupted_status=0)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.diagnostics import diagnostic_log
    from distro_swarm.console.finding import home_to_join
    from distro_swarm.console.output import output_for
    from distro_swarm.console.serving import network_from, serve
    from distro_swarm.core.config import Config
    from distro_swarm.node.create_run import check_hosted, found_run
    from distro_swarm.node.evaluator import keep_evaluating
    from distro_swarm.node.feeder import keep_feeding
    from distro_swarm.node.launch import build_node, place
    from distro_swarm.node.node import Extras, Service
    from distro_swarm.node.resources.budget import Room, disk_room
    from distro_swarm.store.home import open_home
    from distro_swarm.train.runfile import load_run_file

    if args.run_file and args.join:
        raise UserError("A run file starts a new run, and --join serves one that exists.", "Give only one.")
    network = network_from(args, args.join)
    run_file = load_run_file(args.run_file) if args.run_file else None
    folder = args.home
    if folder == default_home("bootstrap"):
        folder = (
            home_to_found(folder, run_file.name, run_file.fingerprint)
            if run_file and not args.run_name
            else home_to_join(folder, args.run_name, network)
        )
    with (
        open_home(folder) as home,
        diagnostic_log(home.folder, args.log_level),
        output_for(as_json=args.json, trains=False) as output,
    ):
        for notice in home.take_notices():
            output.report(notice)
        if not (run_file or network.seeds or home.manifest):
            raise home.lost_manifest() or UserError(
                "There is no run to serve.", "Give a run file (see `init`), or --join ADDR."
            )
        placement, watch = place(home, network, is_bootstrap=True), watch_from(args)  # before the slow part
        if run_file:
            found_run(home, run_file, output.report)
        check_hosted(home, run_file, output.report)
        config = Config(False, args.name, network.seeds, allowed_sources=tuple(args.allow_source))
        services: list[Service] = [keep_feeding] * home.is_founder
        services += [partial(keep_evaluating, args.device, args.tasks_from)] * args.evaluate
        extras = Extras(
            find_room=lambda: Room(sys.maxsize, "", *disk_room(home.folder, args.max_disk)),
            watch=watch,
            services=services,
        )
        serve(
            lambda _: build_node(home, network, config, None, output.report, placement, extras), output.report
        )
