"""Tries changes to the pre-training rule on a small model, and prints a table of every kept result.

python -m benchmarks.optimizer.ideas merged --peers 64 --lr 4e-3
python -m benchmarks.optimizer.ideas --again --results new.jsonl      # every kept run, into another file
"""

import argparse
import json
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from .baselines import adamw
from .problems import Problem, Setting
from .report import best_of
from .rules import Rule, Swarm
from .train import read_results

RESULTS = Path(__file__).with_name("ideas.jsonl")
CONTEXT = 64
_first = partial(Rule, follows_swarm=False)  # version 1, which most of the ideas were tried on
IDEAS = {
    "adamw": None,  # its loss does not depend on the number of peers
    "product": Rule(),
    "product-eighth-payloads": Rule(compression=8 * 857),
    "shorter-look-ahead": Rule(look_ahead=2.2),
    "shaped-before-whitening": Rule(shaping=0.5, shaping_form="before whitening"),
    "shaped-before-whitening-and-shorter": Rule(look_ahead=2.2, shaping=0.5, shaping_form="before whitening"),
    "version-1": _first(),
    "all-momenta-known": _first(knows_all_momenta=True),
    "shared-look-ahead": _first(shared_look_ahead=3),
    "shared-statistics": _first(shared_power=0.5),
    "faster-decay": _first(decay=0.97),
    "shaped": _first(shaping=0.25),
    "shaped-diagonal": _first(shaping=0.5, shaping_form="diagonal"),
    "shaped-rank-4": _first(shaping=0.5, shaping_form="rank 4"),
    "shaped-before-sending": _first(shaping=0.25, shaping_form="before sending"),
    "faster-embedding": _first(embedding_gain=3),
    "merged": _first(merged_payloads=8),
    "quarter-payloads": _first(compression=4 * 857),
    "eighth-payloads": _first(compression=8 * 857),
    "every-fourth-round": _first(turn=4),
}


def measure(key: dict[str, Any], results: Path) -> None:
    if any(key.items() <= row.items() for row in read_results(results)):
        return
    sequences = key["tokens"] // (CONTEXT * key["peers"])
    shape = key["width"], key["layers"]
    setting = Setting(key["peers"], sequences, CONTEXT, key["rounds"], *shape, held_out_sequences=512)
    problem = Problem(setting, key["seed"], None)
    if rule := IDEAS[key["idea"]]:
        Swarm(problem, key["lr"], rule).train()
    else:
        adamw(problem, key["lr"])
    with results.open("a") as file:
        print(json.dumps(key | {"loss": round(problem.held_out_loss(), 4)}), file=file)


def print_table(results: Path) -> None:
    groups = defaultdict(list)
    for row in read_results(results):
        groups[*(row[name] for name in ("width", "layers", "rounds", "tokens", "peers")), row["idea"]].append(
            row
        )
    print("| Width | Layers | Rounds | Tokens | Peers | Idea | Rates tried, ×10⁻³ | Seeds | Held-out loss |")
    print("|--:|--:|--:|--:|--:|---|---|--:|--:|")
    for key in sorted(groups, key=lambda key: (key[:-1], list(IDEAS).index(key[-1]))):
        best = best_of(groups[key])
        print(f"| {' | '.join(map(str, key))} | {best.rates} | {best.seeds} | {best.loss:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ideas", nargs="*", metavar="idea", help=", ".join(IDEAS))
    parser.add_argument("--peers", type=int, nargs="+", default=[4], help="multiples of 4")
    parser.add_argument("--lr", type=float, nargs="+", default=[8e-3])
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--tokens", type=int, default=4096, help="in a round, of all peers together")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--again", action="store_true", help="also make every run that has a kept result")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if unknown := set(args.ideas) - set(IDEAS):
        parser.error(f"no idea is called {min(unknown)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    fixed = {name: getattr(args, name) for name in ("width", "layers", "rounds", "tokens")}
    for idea, peers, lr, seed in product(args.ideas, args.peers, args.lr, args.seed):
        measure({"idea": idea, "peers": peers, "lr": lr, **fixed, "seed": seed}, args.results)
    for row in read_results(RESULTS) if args.again else ():
        measure({name: value for name, value in row.items() if name != "loss"}, args.results)
    print_table(args.results)


if __name__ == "__main__":
    main()
