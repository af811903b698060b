"""`distro-bootstrap plan`: memory, traffic and round time, before a run exists."""

import argparse
from typing import TYPE_CHECKING

from distro_swarm.console.flags import add_json, one_of
from distro_swarm.console.units import parse_rate, ratio, seconds, size, whole_number
from distro_swarm.protocol.limits import MAX_UPDATES_PER_SEAL
from distro_swarm.train.presets import PRESETS

if TYPE_CHECKING:
    from distro_swarm.node.resources.planning import Plan, Way

EXAMPLES = """\
examples:
  distro-bootstrap plan --preset llama-1.2b --peers 32 --upload 10Mbit --download 100Mbit
  distro-bootstrap plan --model distilbert/distilgpt2 --peers 8 --hub-upload 1Gbit
"""


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "plan",
        help="estimate what a run would take",
        description="Estimates memory, traffic and round time, and recommends settings.",
        epilog=EXAMPLES,
    )
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--preset", type=one_of(*PRESETS), help=", ".join(PRESETS))
    model.add_argument("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal language model")
    model.add_argument(
        "--parameters", type=whole_number(10_000, 15 * 10**9), metavar="N", help="any other, such as 7B"
    )
    parser.add_argument("--peers", type=whole_number(2, MAX_UPDATES_PER_SEAL), default=8, metavar="N")
    for flag, default in (("--upload", "10Mbit"), ("--download", "100Mbit")):
        parser.add_argument(
            flag, type=parse_rate, default=default, metavar="RATE", help=f"a peer's (default: {default})"
        )
    parser.add_argument("--hub-upload", type=parse_rate, metavar="RATE", help="of all hubs (default: enough)")
    parser.add_argument(
        "--compression",
        type=ratio(8, 10**6),
        metavar="RATIO",
        help="default: a run's own, for fine-tuning a --model and for pre-training any other",
    )
    parser.add_argument(
        "--round-seconds",
        type=seconds(1, 20_000),
        metavar="N",
        help="how long a peer trains for one update (default: fits the model)",
    )
    add_json(parser)
    parser.set_defaults(run=run)


def _parameters(args: argparse.Namespace) -> int:
    if args.model is None:
        return int(args.parameters or PRESETS[args.preset].parameters)
    from distro_swarm.train.tasks.causal_lm import count_parameters

    return count_parameters(args.model)


def run(args: argparse.Namespace) -> None:
    import msgspec

    from distro_swarm.node.resources.planning import Links, plan
    from distro_swarm.optim.recipe import Recipe
    from distro_swarm.train.runfile.rules import derive_rules

    parameters = _parameters(args)
    planned = plan(
        parameters,
        args.compression or (Recipe.finetuning() if args.model else Recipe.pretraining()).compression,
        args.peers,
        Links(args.upload, args.download, args.hub_upload),
        args.round_seconds or derive_rules(1, parameters, 1, {}).round_seconds,
    )
    print(
        msgspec.json.encode(planned).decode()
        if args.json
        else _describe(planned, _assumptions(planned, args))
    )


def _assumptions(plan: "Plan", args: argparse.Namespace) -> list[str]:
    purpose = "fine-tuning every weight" if args.model else "training from random weights"
    default = "" if args.compression else f", the default for {purpose}"
    links = f"{args.upload * 8 / 1e6:,g} Mbit/s up and {args.download * 8 / 1e6:,g} down"
    return [
        "This assumes:",
        f"  {plan.compression:,.0f}× compression{default} (--compression)",
        f"  {plan.compute_seconds:,g} s of compute a round (--round-seconds)",
        f"  {links} at each peer (--upload, --download)",
    ]


def _row(label: str, *cells: str) -> str:
    return f"  {label:28}" + "".join(f"{cell:>14}" for cell in cells)


def _cells(way: "Way") -> list[str]:
    traffic = map(size, (way.sent, way.received, way.monthly_sent, way.monthly_received))
    return [*traffic, f"{way.exchange_seconds:,.1f} s", f"{way.round_seconds:,.1f} s", f"{way.most_peers:,}"]


def _describe(plan: "Plan", assumptions: list[str]) -> str:
    ways = {"gossip": plan.gossip} | ({"with a hub": plan.hub} if plan.hub else {})
    labels = ("Sent a round", "Received a round", "Sent a month", "Received a month", "Exchange", "Round")
    lines = [
        f"{plan.parameters:,} parameters, {plan.peers:,} peers, updates of {size(plan.update_bytes)}.",
        f"A joiner first downloads {size(plan.checkpoint_bytes)}, in {plan.first_download_seconds:,.0f} s.",
        *assumptions,
        "",
        _row("Memory, before activations", "GPU", "+ host", "CPU alone"),
        *(_row(name, *map(size, amounts.values())) for name, amounts in plan.memory.items()),
        "",
        _row("Each peer", *ways),
        *map(_row, (*labels, "Links give out at (peers)"), *map(_cells, ways.values())),
        "",
    ]
    if plan.hub:
        lines.append(
            f"Hubs: at least {plan.hubs_needed}, sending {size(plan.hub_monthly_sent)} a month in all. "
            f"Under {plan.hub_upload_needed * 8 / 1e6:,.0f} Mbit/s of upload, they set the exchange's pace."
        )
    if plan.peers > max(way.most_peers for way in ways.values()):
        lines.append("The network would limit this run, so these settings lengthen its rounds.")
    lines += ["Recommended for the run file:", "", "[optimizer]", f"compression = {plan.compression:.0f}"]
    lines += ["", "[swarm]"]
    return "\n".join([*lines, *(f"{key} = {value}" for key, value in plan.settings.items())])
