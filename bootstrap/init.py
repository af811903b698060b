"""`distro-bootstrap init`: writes a run file."""

import argparse
import shlex
from pathlib import Path

from distro_swarm.console.flags import add_number, one_of
from distro_swarm.console.units import above_zero
from distro_swarm.protocol.limits import MAX_ROUNDS, MAX_STAGES
from distro_swarm.protocol.text import printable
from distro_swarm.train.presets import PRESET_NAMES
from distro_swarm.train.privacy.disclosure import what_leaves


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "init", help="write a run file", description="Writes a short, commented run file."
    )
    parser.add_argument("run_file", type=Path, metavar="RUN.toml")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--preset", help=f"a built-in model: {', '.join(PRESET_NAMES)} (default: tiny)")
    model.add_argument("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal language model")
    model.add_argument("--task", metavar="NAME", help="your own installed task")
    parser.add_argument(
        "--weights", type=Path, metavar="DIR", help="start a preset or task from an earlier run's export"
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--data", type=Path, metavar="PATH", help="a file or folder (default: Python's library)"
    )
    data.add_argument("--dataset", metavar="NAME", help="a Hugging Face data set")
    data.add_argument("--private", action="store_true", help="each peer trains on its own --data")
    add_number(
        parser, "--lora", 1, 1_024, metavar="RANK", help="train only adapters of this rank, for a --model"
    )
    length = parser.add_mutually_exclusive_group()
    add_number(length, "--rounds", 1, MAX_ROUNDS, help="how many optimizer steps the run takes")
    length.add_argument(
        "--epochs", type=above_zero(10_000), metavar="N", help="or how often it goes through the data"
    )
    admission = parser.add_mutually_exclusive_group()
    admission.add_argument(
        "--admission",
        type=one_of("open", "work", "invite"),
        metavar="open|work|invite",
        help="who counts: anyone (the default), anyone whose work has been checked, or only the invited",
    )
    admission.add_argument("--invite-only", action="store_true", help="admit only the peers that you invite")
    add_number(
        parser, "--stages", 2, MAX_STAGES, help="cut the model into this many, for peers with small cards"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.train.runfile import write_run_file

    choices = (
        "preset",
        "model",
        "task",
        "weights",
        "data",
        "dataset",
        "private",
        "rounds",
        "invite_only",
        "stages",
        "admission",
        "lora",
        "epochs",
    )
    write_run_file(args.run_file, **{name: getattr(args, name) for name in choices})
    path = printable(shlex.quote(str(args.run_file)))
    print(f"Wrote {path}. Check its data, then start the run:")
    print(f"  distro-bootstrap preview {path}\n  distro-bootstrap host {path}")
    if args.private:
        is_invite_only = args.invite_only or args.admission == "invite"
        print(what_leaves(invite_only=is_invite_only, has_held_out=False))
    if not (args.admission or args.invite_only or args.private or args.task or args.stages):
        print(
            'Anyone with its address could wreck this run. To make it public, set admission = "work" in it.'
        )
