"""`distro-bootstrap preview`: a run's data as its model will see it."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from distro_swarm.console.flags import add_json, add_number, print_result
from distro_swarm.protocol.text import printable

if TYPE_CHECKING:
    from distro_swarm.train.preview import Preview


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "preview",
        help="show the data as the model will see it",
        description="Shows a few samples with the trained tokens marked, and what was used and left out.",
    )
    parser.add_argument("run_file", type=Path, metavar="RUN.toml")
    add_number(parser, "--samples", 1, 1_000, default=3, help="how many to show (default: %(default)s)")
    add_number(parser, "--limit", 1, 10**12, help="read only the first N records")
    parser.add_argument("--data", type=Path, metavar="PATH", help="a peer's own data, for a private run")
    parser.add_argument(
        "--source", metavar="NAME", help="which of the [data.NAME] sections (default: the first)"
    )
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.bars import showing_progress
    from distro_swarm.train.runfile import load_run_file

    run_file = load_run_file(args.run_file)
    from distro_swarm.train.preview import preview

    with showing_progress() as progress:
        found = preview(
            run_file,
            progress,
            samples=args.samples,
            limit=args.limit,
            private_data=args.data,
            source=args.source,
        )
    fields = vars(found) | {
        "samples": [[{"text": text, "trained": trained} for text, trained in one] for one in found.samples],
        "notes": [note._asdict() for note in found.notes],
    }
    print_result(args, printable("\n".join(_lines(found)), keep="\n"), "preview", **fields)


def _lines(found: "Preview") -> list[str]:
    lines = ["The model learns to write what is between ⟦ and ⟧.", ""] if found.samples else []
    for number, sample in enumerate(found.samples, 1):
        marked = "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in sample)
        lines += [f"Sample {number}:", *(f"  | {line}" for line in marked.split("\n")), ""]
    lines += [f"{kind[0].upper()}{kind[1:]} used: {number:,}." for kind, number in sorted(found.used.items())]
    lines.append(
        f"{found.unit.capitalize()}: {found.training:,} for training, and {found.held_out:,} held out."
    )
    if found.samples:
        lines.append(f"Training tokens that the loss covers: {found.trained:,}.")
    if len(found.sources) > 1:
        lines.append(f"This is one of the sources {', '.join(found.sources)}. Choose with --source.")
    return [*lines, *(map(str, found.notes) if found.notes else ["Nothing was left out."])]
