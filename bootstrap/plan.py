"""`distro-bootstrap plan`: memory, disk, traffic and speed, before a run exists."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from distro_swarm.console.descriptions import describe_way
from distro_swarm.console.flags import add_json, add_number, one_of
from distro_swarm.console.units import duration, parse_rate, parse_size, ratio, seconds, size
from distro_swarm.protocol.limits import MAX_ROUNDS, MAX_STAGES, MAX_UPDATES_PER_SEAL
from distro_swarm.train.presets import PRESETS

if TYPE_CHECKING:
    from distro_swarm.node.resources.planning import Plan, Way, Workload

EXAMPLES = """\
examples:
  distro-bootstrap plan run.toml --peers 32
  distro-bootstrap plan --preset llama-1.2b --peers 32 --upload 10Mbit --download 100Mbit
  distro-bootstrap plan --model distilbert/distilgpt2 --peers 8 --hub-upload 1Gbit
"""


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "plan",
        help="estimate what a run would take",
        description="Estimates memory, disk, traffic and speed, and recommends settings.",
        epilog=EXAMPLES,
    )
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("run_file", type=Path, nargs="?", metavar="RUN.toml", help="a run file")
    model.add_argument("--preset", type=one_of(*PRESETS), help=", ".join(PRESETS))
    model.add_argument("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal language model")
    add_number(model, "--parameters", 10_000, 15 * 10**9, help="any other, such as 7B")
    add_number(parser, "--peers", 2, MAX_UPDATES_PER_SEAL, default=8)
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
    add_number(parser, "--batch-tokens", 1, 2**40, help="the size of a step, such as 4M")
    add_number(
        parser,
        "--round-payloads",
        1,
        MAX_UPDATES_PER_SEAL,
        help="shrink updates in a swarm of more peers than this",
    )
    add_number(parser, "--rounds", 1, MAX_ROUNDS, help="the run's length")
    add_number(
        parser, "--tokens-per-second", 1, 10**9, help="of one peer (default: an estimate for a 24 GB card)"
    )
    parser.add_argument(
        "--monthly-traffic",
        type=parse_size,
        default="5TB",
        metavar="SIZE",
        help="the most that the recommendation may ask of a volunteer (default: 5TB)",
    )
    for flag, default, what in (("--card-memory", "24GB", "a peer's GPU"), ("--ram", "32GB", "its machine")):
        parser.add_argument(
            flag, type=parse_size, default=default, metavar="SIZE", help=f"of {what} (default: {default})"
        )
    add_number(parser, "--stages", 2, MAX_STAGES, help="that the model is cut into")
    add_json(parser)
    parser.set_defaults(run=run)


def _parameters(args: argparse.Namespace) -> int:
    if args.model is None:
        return int(args.parameters or PRESETS[args.preset].parameters)
    from distro_swarm.train.tasks.causal_lm import count_parameters

    return count_parameters(args.model)


def _workload(args: argparse.Namespace) -> "Workload":
    """Flags overrule the run file."""
    from msgspec.structs import replace

    from distro_swarm.node.resources.planning import Workload, usual_speed
    from distro_swarm.optim.recipe import Recipe
    from distro_swarm.train.runfile.rules import derive_rules
    from distro_swarm.train.runfile.settings import DEFAULT_ROUNDS

    chosen = {
        key: value
        for key in ("round_seconds", "batch_tokens", "round_payloads", "stages")
        if (value := getattr(args, key))
    }
    if args.run_file:
        from distro_swarm.train.prepare import outline
        from distro_swarm.train.runfile import load_run_file

        run_file = load_run_file(args.run_file)
        optimizer = replace(
            run_file.optimizer, compression=args.compression or run_file.optimizer.compression
        )
        layout, rules, whole = outline(
            dataclasses.replace(run_file, optimizer=optimizer, swarm=run_file.swarm | chosen)
        )
        parameters, compression, payload = layout.parameters, layout.recipe.compression, layout.payload_bytes
    else:
        whole = parameters = _parameters(args)
        compression = (
            args.compression or (Recipe.finetuning() if args.model else Recipe.pretraining()).compression
        )
        payload = max(1, int(2 * parameters / compression))
        rules = derive_rules(DEFAULT_ROUNDS, parameters, 1, chosen | {"token_cap": 2**40})
    rules, speed = (
        replace(rules, rounds=args.rounds or rules.rounds),
        args.tokens_per_second or usual_speed(whole),
    )
    return Workload(parameters, compression, payload, rules, speed, whole - parameters)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.node.resources.planning import Links, plan
    from distro_swarm.node.resources.ways_to_train import Computer, ways_to_train

    work, links = _workload(args), Links(args.upload, args.download, args.hub_upload, args.monthly_traffic)
    computer = Computer(args.card_memory, args.ram, args.upload, work.tokens_per_second)
    ways = ways_to_train(work.parameters, work.frozen, work.rules.stages, computer)
    planned = msgspec.structs.replace(plan(work, args.peers, links), ways_to_train=ways)
    print(
        msgspec.json.encode(planned).decode()
        if args.json
        else _describe(planned, _assumptions(planned, args))
    )


def _assumptions(plan: "Plan", args: argparse.Namespace) -> list[str]:
    purpose = "fine-tuning every weight" if args.model else "training from random weights"
    default = "" if args.compression or args.run_file else f", the default for {purpose}"
    links = f"{args.upload * 8 / 1e6:,g} Mbit/s up and {args.download * 8 / 1e6:,g} down"
    return [
        "This assumes:",
        f"  {plan.compression:,.0f}× compression{default} (--compression)",
        f"  {round(plan.compute_seconds, 2):,g} s of compute a round (--round-seconds, --batch-tokens)",
        f"  {plan.peer_tokens_per_second:,.0f} tokens a second at each peer (--tokens-per-second)",
        f"  {links} at each peer (--upload, --download)",
        f"  {plan.rounds:,} rounds (--rounds)",
        f"  a card of {size(args.card_memory)} in a machine with {size(args.ram)} (--card-memory, --ram)",
    ]


def _row(label: str, *cells: str) -> str:
    return f"  {label:28}" + "".join(f"{cell:>14}" for cell in cells)


def _cells(way: "Way") -> dict[str, str]:
    return {
        "Sent a round": size(way.sent),
        "Received a round": size(way.received),
        "Sent a month": size(way.monthly_sent),
        "Received a month": size(way.monthly_received),
        "Exchange": duration(way.exchange_seconds),
        "Round": duration(way.round_seconds),
        "Tokens a step": f"{way.step_tokens:,}",
        "Tokens a second, in all": f"{way.tokens_per_second:,.0f}",
        "Time to finish": duration(way.seconds_to_finish),
        "Links give out at (peers)": f"{way.most_peers:,}",
    }


def _describe(plan: "Plan", assumptions: list[str]) -> str:
    ways = {"gossip": plan.gossip, "with a hub": plan.hub, "recommended": plan.recommended}
    columns = {name: _cells(way) for name, way in ways.items() if way}
    lines = [
        f"{plan.parameters:,} parameters, {plan.peers:,} peers, updates of {size(plan.update_bytes)}.",
        f"A joiner first downloads a checkpoint of {size(plan.checkpoint_bytes)} and up to "
        f"{size(plan.joiner_log_bytes)} of log, in {duration(plan.first_download_seconds)} of its link.",
        *assumptions,
        "",
        _row("Memory, before activations", "GPU", "+ host", "CPU alone"),
        *(_row(name, *map(size, amounts.values())) for name, amounts in plan.memory.items()),
        "",
        "  On that card, the fastest way first:",
        *(f"    {describe_way(way)}" for way in plan.ways_to_train),
        "",
        _row("Disk, before data", "at least", "usually"),
        *(
            _row(role, size(plan.disk[f"{role}_least"]), size(plan.disk[role]))
            for role in ("peer", "bootstrap")
        ),
        "",
        _row("Each peer", *columns),
        *(_row(label, *(cells[label] for cells in columns.values())) for label in columns["gossip"]),
        "",
    ]
    return "\n".join([*lines, *_advice(plan)])


def _advice(plan: "Plan") -> list[str]:
    if not plan.recommended:
        return ["No settings let these links carry so many peers. Plan for fewer, or for a smaller model."]
    lines = []
    if plan.needs_hub:
        monthly = plan.peers * plan.recommended.monthly_received
        lines.append(
            f"Hubs: at least {plan.hubs_needed}, sending {size(monthly)} a month in all. "
            f"Under {plan.hub_upload_needed * 8 / 1e6:,.0f} Mbit/s of upload, they set the exchange's pace."
        )
    if plan.recommended.step_tokens > 1.01 * plan.gossip.step_tokens:
        lines.append(
            "The network would limit this run (see --monthly-traffic), so these settings lengthen its rounds."
        )
    if plan.recommended_compression != plan.compression:
        lines.append("They also compress more, which slows learning.")
    lines += [
        "Recommended for the run file:",
        "",
        "[optimizer]",
        f"compression = {plan.recommended_compression:.0f}",
    ]
    return [*lines, "", "[swarm]", *(f"{key} = {value}" for key, value in plan.settings.items())]
