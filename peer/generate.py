"""`distro-peer generate`: text or pictures from the newest weights in a home."""

import argparse
from contextlib import suppress
from pathlib import Path

from distro_swarm.console.flags import add_device, add_home, add_json, add_number, print_result
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.text import printable


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "generate",
        help="write text, or draw pictures, with the newest weights",
        description="Continues a prompt with the newest weights in this home, or draws pictures with them.",
    )
    parser.add_argument("prompt", nargs="?", default="", metavar="PROMPT", help="the text to continue")
    parser.add_argument("--chat", action="store_true", help="reply to the prompt, through the chat template")
    add_number(parser, "--max-tokens", 1, 10**6, default=200, help="default: %(default)s")
    parser.add_argument(
        "--temperature",
        type=_temperature,
        default=0.8,
        metavar="T",
        help="0 is greedy (default: %(default)s)",
    )
    add_number(parser, "--seed", 0, 2**32, default=0, help="default: %(default)s")
    parser.add_argument("--out", type=Path, metavar="FILE.png", help="for pictures (default: samples.png)")
    add_home(parser)
    add_device(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 100:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a number from 0 to 100")


def run(args: argparse.Namespace) -> None:
    from distro_swarm.node.replay import open_newest
    from distro_swarm.train.compute.device import use_threads
    from distro_swarm.train.export.folders import new_file
    from distro_swarm.train.tasks.diffusion import DiffusionObjective

    use_threads(args.threads)
    learner, round = open_newest(args.home, args.device)
    if isinstance(learner.objective, DiffusionObjective):
        if args.prompt or args.chat:
            raise UserError("This run's model draws without a prompt.", "Leave the prompt out.")
        path = args.out or Path("samples.png")
        with new_file(path) as file:
            learner.objective.draw_pictures(file, args.seed)
        result, shown = {"file": str(path)}, f"Wrote pictures from round {round} to {path}."
    else:
        if args.out:
            raise UserError("--out is for pictures, and this run's model draws none.", "Leave it out.")
        text = learner.generate(
            args.prompt, args.max_tokens, temperature=args.temperature, seed=args.seed, chat=args.chat
        )
        result, shown = {"text": text}, text if args.chat else args.prompt + text
    print_result(args, printable(shown, keep="\n\t"), "generated", round=round, **result)
