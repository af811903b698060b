"""`distro-bootstrap set`, `rollback`, `add-data` and `successor`."""

import argparse

from distro_swarm.console.flags import add_invite, add_number, add_transport, one_of
from distro_swarm.console.units import whole_number
from distro_swarm.protocol.limits import MAX_ROUNDS

from .govern import add_order, report_order

SET_KEYS = """\
keys:
  optimizer.lr             the rate, at its peak
  optimizer.warmup         rounds in which the rate climbs: from where it is if lr is raised, else from 0
  optimizer.schedule       constant, decay (from now to the last round) or default
  optimizer.weight_decay
  optimizer.compression    at least what the run was founded with
  swarm.batch_tokens, swarm.token_cap
  swarm.round_seconds, swarm.grace_seconds, swarm.patience_seconds
  swarm.checkpoint_every, swarm.round_payloads
  data.NAME.weight         a source's part of the mixture
  evaluation.node          the peer id of the evaluator that dashboards believe

example:
  distro-bootstrap set optimizer.lr=0.001 data.code.weight=2
"""
_SOURCE_KEYS = (
    *("weight", "held_out", "dataset", "subset", "split", "column", "prompt_column", "encoding"),
    *("token_type", "stream", "part_tokens"),
)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = add_order(commands, "set", "change the run's settings while it runs", run_set, epilog=SET_KEYS)
    parser.add_argument("settings", nargs="+", metavar="KEY=VALUE")

    parser = add_order(commands, "rollback", "go on from the weights of an earlier checkpoint", run_rollback)
    parser.add_argument("round", type=whole_number(0, MAX_ROUNDS), metavar="ROUND")

    parser = add_order(commands, "add-data", "add a source to the run's mixture of data", run_add_data)
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files, folders, or addresses of token files"
    )
    parser.add_argument("--name", required=True, help="what the source is called")
    parser.add_argument("--weight", type=float, metavar="W", help="its part of the mixture (default: 1)")
    keys = parser.add_argument_group("as in a run file's [data] section")
    keys.add_argument("--held-out", metavar="PATH")
    for flag in ("--dataset", "--subset", "--split", "--column", "--prompt-column", "--encoding"):
        keys.add_argument(flag, metavar="NAME")
    keys.add_argument("--token-type", type=one_of("uint16", "uint32"), metavar="TYPE")
    keys.add_argument("--stream", action="store_true", help="prepare it as the run advances")
    add_number(keys, "--part-tokens", 1_000, 2**35)

    parser = add_order(
        commands, "successor", "name the run that follows this one", run_successor, waits=False
    )
    parser.add_argument("address", metavar="ADDR", help="a node of the next run")
    add_invite(parser)
    add_transport(parser)


def run_set(args: argparse.Namespace) -> None:
    from distro_swarm.console.changing import set_settings

    report_order(args, set_settings(args.home, args.settings))


def run_rollback(args: argparse.Namespace) -> None:
    from distro_swarm.console.changing import roll_back

    report_order(args, *roll_back(args.home, args.round))


def run_add_data(args: argparse.Namespace) -> None:
    from distro_swarm.console.bars import showing_progress
    from distro_swarm.console.changing import add_data

    urls = [path for path in args.paths if path.startswith(("http://", "https://"))]
    keys = {key: getattr(args, key) for key in _SOURCE_KEYS if getattr(args, key) is not None}
    keys |= {"url": urls, "path": [path for path in args.paths if path not in urls]}
    with showing_progress() as progress:
        order = add_data(args.home, args.name, keys, progress)
    report_order(args, order)


def run_successor(args: argparse.Namespace) -> None:
    from distro_swarm.console.changing import name_successor
    from distro_swarm.console.finding import ask
    from distro_swarm.console.flags import print_result
    from distro_swarm.node.launch import Network
    from distro_swarm.protocol.address import parse_addresses
    from distro_swarm.protocol.admission import Token
    from distro_swarm.protocol.text import printable

    seeds = tuple(parse_addresses([args.address]))
    token = Token.from_text(args.invite) if args.invite else None
    manifest = ask(Network(seeds, token=token, transport=args.transport)).manifest
    order = name_successor(args.home, str(seeds[0]), manifest.id)
    text = (
        f"Signed order {order.sequence}: {printable(manifest.name)} follows this run. "
        "Peers with --follow-successor hear of it while this run's bootstrap is up."
    )
    print_result(
        args, text, "order", kind=order.kind, sequence=order.sequence, number=order.sequence, applied=True
    )
