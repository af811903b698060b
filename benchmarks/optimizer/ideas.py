"""Tries changes to the pre-training rule on a small model, and prints a table of every kept result.

python -m benchmarks.optimizer.ideas                          # each planned run that has no result yet
python -m benchmarks.optimizer.ideas merged --peers 64 --lr 4e-3
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from .baselines import adamw
from .problems import Problem, Setting
from .rules import Rule, Swarm
from .train import read_results

RESULTS = Path(__file__).with_name("ideas.jsonl")
CONTEXT, DEFAULT_RATE = 64, 3e-3
IDEAS = {  # the rule, and the rates to try for each number of peers
    "adamw": (None, {4: (3e-3, 6e-3)}),  # its loss does not depend on the number of peers
    "product": (Rule(), {4: (5e-3, 8e-3), 32: (3e-3, 5e-3), 64: (4e-3,)}),
    "follows-swarm": (Rule(follows_swarm=True), {4: (8e-3,), 32: (5e-3,)}),
    "all-momenta-known": (Rule(knows_all_momenta=True), {32: (5e-3,)}),
    "shared-look-ahead": (Rule(shared_look_ahead=3), {32: (5e-3,)}),
    "shared-statistics": (Rule(shared_power=0.5), {32: (5e-3,)}),
    "faster-decay": (Rule(decay=0.97), {32: (5e-3,)}),
    "shaped": (Rule(shaping=0.25), {4: (14e-3,), 32: (14e-3,)}),
    "shaped-diagonal": (Rule(shaping=0.5, shaping_form="diagonal"), {4: (8e-3,), 32: (10e-3,)}),
    "shaped-rank-4": (Rule(shaping=0.5, shaping_form="rank 4"), {4: (10e-3,), 32: (10e-3,)}),
    "shaped-before-sending": (Rule(shaping=0.25, shaping_form="before sending"), {32: (9e-3,)}),
    "faster-embedding": (Rule(embedding_gain=3), {4: (6e-3,), 32: (5e-3,)}),
    "merged": (Rule(merged_payloads=8), {32: (3e-3,), 64: (3e-3,)}),
    "quarter-payloads": (Rule(compression=4 * 857), {32: (5e-3,)}),
    "eighth-payloads": (Rule(compression=8 * 857), {64: (5e-3,)}),
    "every-fourth-round": (Rule(turn=4), {32: (5e-3,)}),
}


def measure(key: dict[str, Any], results: Path) -> None:
    if any(key.items() <= row.items() for row in read_results(results)):
        return
    sequences = key["tokens"] // (CONTEXT * key["peers"])
    setting = Setting(key["peers"], sequences, CONTEXT, key["rounds"], key["width"], held_out_sequences=512)
    problem = Problem(setting, key["seed"], None)
    if rule := IDEAS[key["idea"]][0]:
        Swarm(problem, key["lr"], rule).train()
    else:
        adamw(problem, key["lr"])
    with results.open("a") as file:
        print(json.dumps(key | {"loss": round(problem.held_out_loss(), 4)}), file=file)


def print_table(results: Path) -> None:
    groups = defaultdict(dict)
    for row in read_results(results):
        key = (*(row[name] for name in ("width", "rounds", "tokens", "seed", "peers")), row["idea"])
        groups[key][row["lr"]] = row["loss"]
    print("| Width | Rounds | Tokens | Seed | Peers | Idea | Rates tried, ×10⁻³ | Held-out loss |")
    print("|--:|--:|--:|--:|--:|---|---|--:|")
    for key in sorted(groups, key=lambda key: (key[:-1], list(IDEAS).index(key[-1]))):
        losses = groups[key]
        rates = ", ".join(f"{1e3 * lr:g}" for lr in sorted(losses))
        print(f"| {' | '.join(map(str, key))} | {rates} | {min(losses.values()):.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ideas", nargs="*", default=list(IDEAS), metavar="idea", help=", ".join(IDEAS))
    parser.add_argument("--peers", type=int, nargs="+", help="multiples of 4")
    parser.add_argument("--lr", type=float, nargs="+")
    parser.add_argument("--tokens", type=int, default=4096, help="in a round, of all peers together")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    fixed = {name: getattr(args, name) for name in ("width", "rounds", "tokens", "seed")}
    for idea in args.ideas:
        planned = IDEAS[idea][1]
        for peers in args.peers or planned:
            for lr in args.lr or planned.get(peers, (DEFAULT_RATE,)):
                measure({"idea": idea, "peers": peers, "lr": lr} | fixed, args.results)
    print_table(args.results)


if __name__ == "__main__":
    main()
