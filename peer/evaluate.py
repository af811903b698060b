"""`distro-peer eval`: how good the newest weights in a home are."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distro_swarm.console.flags import add_device, add_home, add_json, add_number, print_result
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.text import printable

if TYPE_CHECKING:
    from distro_swarm.train.learner import Learner

# The DisTrO report's zero-shot set, as lm-eval names it.
ZERO_SHOT_TASKS = ("arc_challenge", "arc_easy", "hellaswag", "openbookqa", "piqa", "winogrande")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "eval",
        help="measure the newest weights: loss, perplexity and benchmarks",
        description="Measures the newest weights in this home, by default on the run's held-out data.",
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--data", type=Path, metavar="PATH", help="measure on this file or folder")
    what.add_argument("--zero-shot", action="store_true", help=f"run {', '.join(ZERO_SHOT_TASKS)}")
    what.add_argument(
        "--tasks", nargs="+", metavar="TASK", help="run these lm-eval tasks (names or YAML files)"
    )
    add_number(parser, "--limit", 1, 10**9, help="use at most N samples (of each task)")
    add_number(parser, "--round", 0, 10**9, help="an earlier round (default: the newest)")
    add_home(parser)
    add_device(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.node.replay import open_newest
    from distro_swarm.train.compute.device import use_threads
    from distro_swarm.train.export.zero_shot import check_installed, run_benchmarks

    tasks = ZERO_SHOT_TASKS if args.zero_shot else args.tasks
    if tasks:
        check_installed()
    use_threads(args.threads)
    learner, round = open_newest(args.home, args.device, round_=args.round)
    if tasks:
        result = {"tasks": run_benchmarks(learner, tasks, args.limit)}
        lines = [_task_line(task, metrics) for task, metrics in result["tasks"].items()]
    else:
        result, lines = _loss(learner, args)
    text = "\n  ".join([f"The weights of round {round}:", *map(printable, lines)])
    print_result(args, text, "evaluated", round=round, **result)


def _loss(learner: "Learner", args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    from distro_swarm.console.bars import showing_progress
    from distro_swarm.train.tasks.language import LanguageObjective

    with showing_progress() as progress:
        measured = learner.evaluate(args.limit, data=args.data, progress=progress)
    if measured is None:
        raise UserError(
            f"There is nothing to measure in {args.data}." if args.data else "This run has no held-out data.",
            "Name some with --data PATH.",
        )
    loss, count = measured
    if not loss < 700:  # beyond that, or NaN, it has no perplexity
        raise UserError(f"The model's loss is {loss}.", "Train it again with a lower lr.")
    if isinstance(learner.objective, LanguageObjective):
        line = f"loss {loss:.4f}, perplexity {math.exp(loss):,.2f}, on {count:,} tokens"
        sources = {} if args.data else learner.losses_by_source(learner.standing, args.limit or 10**9)
        result = {"loss": loss, "perplexity": math.exp(loss), "tokens": count, "sources": sources}
        return result, [line, *(f"{name}: loss {one:.4f}" for name, one in sources.items())]
    return {"loss": loss, "samples": count}, [f"loss {loss:.4f} on {count:,} samples"]


def _task_line(task: str, metrics: dict[str, float]) -> str:
    scores = [
        f"{name} {value:.4f}"
        + (f" +/- {metrics[f'{name}_stderr']:.4f}" if f"{name}_stderr" in metrics else "")
        for name, value in metrics.items()
        if "_stderr" not in name
    ]
    return f"{task:<16} {'   '.join(scores)}"
