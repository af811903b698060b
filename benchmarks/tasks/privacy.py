"""Held-out loss against epsilon for one peer with private text: DisTrO, and dense DP-SGD."""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from distro_swarm.optim import Contribution
from distro_swarm.protocol.changes import Schedule
from distro_swarm.train.privacy.budget import Budget
from distro_swarm.train.privacy.learner import PrivateLearner
from distro_swarm.train.stdlib_text import stdlib_files
from tests.train.runs import CPU, build, compute

MODEL = 'preset = "tiny"\nwidth = 64\nfeed_forward = 192'
TEXT_BYTES = 4_000_000


def trained(folder, run, epsilon, lr):
    """With DisTrO's defaults, or with dense SGD at that rate, with momentum and the same schedule."""
    manifest, path = run[0], folder / "privacy.json"
    learner, rounds = (
        PrivateLearner(*run, CPU, private_data=folder / "own.txt", private_cache=folder / "own"),
        manifest.rules.rounds,
    )
    learner.load_weights(manifest.weights)
    path.unlink(missing_ok=True)
    learner.budget = Budget.of(path, epsilon, None)
    dense = torch.optim.SGD(learner.parameters.values(), 0, momentum=0.9)
    for round_ in range(1, rounds + 1):
        if lr is None:
            learner.apply(round_, [Contribution(compute(learner, round_, look_ahead=True).payload, 1, 0)])
            continue
        learner.budget.spend(*(plan := learner.noise_and_chance(round_)))
        for name, gradient in learner.noised_gradient(*plan).items():
            learner.parameters[name].grad = (
                gradient * learner.objective.sample_tokens / manifest.rules.token_cap
            )
        dense.param_groups[0]["lr"] = lr * float(Schedule().share_at(round_, rounds))
        dense.step()
        dense.zero_grad()
    return {"loss": round(learner.evaluate(1_024).loss, 3), "spent": round(learner.budget.spent, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--batch", type=int, default=64, help="samples")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 8])
    parser.add_argument("--lr", type=float, nargs="+", default=[0.1, 0.3], help="DP-SGD's search")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        text = "".join(path.read_text(errors="replace") for path in stdlib_files())
        (folder / "own.txt").write_text(text[:TEXT_BYTES])
        run = build(
            folder,
            MODEL,
            "private = true",
            rounds=args.rounds,
            swarm=f"token_cap = {64 * args.batch}",
            compression=857,
        )
        for epsilon in args.epsilon:
            for lr in (None, *args.lr):
                method = {"epsilon": epsilon, "method": f"DP-SGD at {lr}" if lr else "DisTrO"}
                print(json.dumps(method | trained(folder, run, epsilon, lr)), flush=True)


if __name__ == "__main__":
    main()
