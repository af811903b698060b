"""`distro-peer join`: train in a run until it ends."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from distro_swarm.console.flags import add_device, add_node, one_of
from distro_swarm.console.homes import SHORT_ID, default_home, home_of_run, with_identity_of
from distro_swarm.console.units import above_zero, parse_hours, parse_size, whole_number
from distro_swarm.console.watching import watch_from
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.limits import MAX_STAGES

if TYPE_CHECKING:
    from distro_swarm.node.launch import Network
    from distro_swarm.store.home import Home

EXAMPLES = """\
examples:
  distro-peer join ADDR --name attic
  distro-peer join ADDR --hours 22:00-07:00 --max-upload 5Mbit --max-memory 6GB
  distro-peer join ADDR --device cuda:0,cuda:1   two cards as one peer
  DISTRO_MAX_DISK=20GB distro-peer join ADDR     any flag, from the environment
"""


def _stage(text: str) -> int | str:
    return "auto" if text.strip().lower() == "auto" else whole_number(1, MAX_STAGES)(text)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "join",
        help="train in a run",
        description="Joins a run through any of its nodes and trains until it ends. Ctrl-C is always safe.",
        epilog=EXAMPLES,
    )
    parser.add_argument(
        "addresses", nargs="*", default=[], metavar="ADDR", help="leave it out to return to this home's run"
    )
    parser.add_argument("--data", type=Path, metavar="PATH", help="your own data, in a run with private data")
    add_device(parser, ", or several with commas")
    parser.add_argument(
        "--kernels",
        type=one_of("auto", "triton", "plain"),
        default="auto",
        metavar="KIND",
        help="auto, triton or plain: what compresses and applies updates (default: the fastest that works)",
    )
    parser.add_argument(
        "--epsilon",
        type=above_zero(1_000),
        metavar="N",
        help="train on your --data with this differential privacy, such as 8",
    )
    parser.add_argument(
        "--delta", type=above_zero(0.1), metavar="N", help="of that guarantee (default: 1e-5)"
    )
    parser.add_argument(
        "--stage",
        type=_stage,
        metavar="auto|N",
        help="in a run with stages: hold only stage N, from 1, or whichever needs this peer",
    )
    parser.add_argument(
        "--stream", action="store_true", help="keep only a few layers on the device, even if the model fits"
    )
    limits = add_node(parser, "peer", "a free port on every interface")
    limits.add_argument("--max-memory", type=parse_size, metavar="SIZE", help="of the training device")
    limits.add_argument(
        "--hours",
        type=parse_hours,
        help="work only then, such as 22:00-07:00 (local time) or '22:00-07:00 Europe/Berlin'",
    )
    limits.add_argument(
        "--pause-file", type=Path, metavar="PATH", help="pause while it exists (default: HOME/pause)"
    )
    limits.add_argument("--train-if", metavar="COMMAND", help="pause while this shell command fails")
    parser.add_argument(
        "--follow-successor",
        action="store_true",
        help="when the run ends, join the one that its host names next",
    )
    parser.set_defaults(run=run, interrupted_status=0)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.diagnostics import diagnostic_log
    from distro_swarm.console.finding import await_successor, home_to_join
    from distro_swarm.console.output import output_for
    from distro_swarm.console.serving import network_from
    from distro_swarm.node.resources.budget import disk_used
    from distro_swarm.store.home import open_home

    network = network_from(args, args.addresses)
    if os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("RANK", "0") != "0":
        _follow(args)
        return
    if args.data and not args.data.exists():
        raise UserError(f"There is no file or folder {args.data}.", "Check the path given to --data.")
    if args.data and args.follow_successor:
        raise UserError(
            "Your private data must not go to a run that you have not seen.", "Leave out --follow-successor."
        )
    first, is_default = args.home.expanduser(), args.home == default_home("peer")
    folder = home_to_join(first, args.run_name, network) if is_default else first
    while True:
        with open_home(folder) as home, diagnostic_log(home.folder, args.log_level):
            if not (network.seeds or home.manifest):
                raise UserError(
                    "No address was given.", "Ask the run's host for its `distro-peer join` line."
                )
            has_finished = _train(args, home, network)
        if not (has_finished and args.follow_successor):
            return
        with output_for(as_json=args.json, trains=True) as output:
            run_id, network = await_successor(folder, network, output.report)
        if args.max_disk:  # the limit is for all that this peer keeps
            own = disk_used(folder) - sum(map(disk_used, folder.glob("next-*")))
            args.max_disk = max(1, args.max_disk - own)
        inside = first / f"next-{run_id.hex()[:SHORT_ID]}"  # a named home may be all that a container keeps
        folder = home_of_run(first, run_id) if is_default else with_identity_of(first, inside)


def _follow(args: argparse.Namespace) -> None:
    from distro_swarm.train.compute.rank_main import follow
    from distro_swarm.train.compute.ranks import devices_of_a_peer

    with devices_of_a_peer(args.device, args.threads) as (_, ranks):
        assert ranks is not None
        follow(ranks, args.threads)


def _train(args: argparse.Namespace, home: "Home", network: "Network") -> bool:
    """Returns whether the run has finished."""
    from distro_swarm.console.output import output_for
    from distro_swarm.console.serving import serve
    from distro_swarm.console.shifts import Shifts
    from distro_swarm.core.config import Config
    from distro_swarm.node.launch import build_node, place
    from distro_swarm.node.node import Extras, Node
    from distro_swarm.node.resources.budget import disk_room
    from distro_swarm.protocol.reports import Notice

    placement, watch = place(home, network, is_bootstrap=False), watch_from(args)  # before torch is loaded

    from distro_swarm.node.resources.hardware import describe_hardware, room_for
    from distro_swarm.node.worker.model_worker import ModelWorker
    from distro_swarm.optim.backend import use_kernels
    from distro_swarm.train.compute.ranks import devices_of_a_peer
    from distro_swarm.train.privacy.budget import Budget

    budget = Budget.of(home.budget_path, args.epsilon, args.delta)
    with devices_of_a_peer(args.device, args.threads) as (device, ranks):
        kernels = use_kernels(device, args.kernels)
        config, count = (
            Config(
                True,
                args.name,
                network.seeds,
                allowed_sources=tuple(args.allow_source),
                stage=args.stage if isinstance(args.stage, int) else 0,
                may_move=args.stage == "auto",
                tells_held_out=budget is None,
            ),
            ranks.count if ranks else 1,
        )
        extras = Extras(
            describe_hardware(device),
            lambda: room_for(device, args.max_memory, disk_room(home.folder, args.max_disk), count),
            watch,
        )

        def build(was_paused: bool) -> Node:
            worker = ModelWorker(
                device,
                home,
                args.threads,
                args.data,
                args.max_memory,
                ranks,
                streams=args.stream,
                budget=budget,
            )
            claimed = None if was_paused else placement  # another program may have taken the port since
            return build_node(home, network, config, worker, output.report, claimed, extras)

        with output_for(as_json=args.json, trains=True) as output:
            if kernels.fallback:
                output.report(Notice("kernels", kernels.fallback))
            shifts = Shifts(args.hours, args.pause_file or home.folder / "pause", args.train_if)
            return serve(build, output.report, shifts)
