"""Every run of the table that has no result yet: some rates for each method, then more seeds at the best.

python -m benchmarks.optimizer.suite --text FILE [--only SETTING ...]
"""

import argparse
import json
from pathlib import Path

from .problems import SETTINGS
from .train import RESULTS, measure

PLAN = (  # setting, method, rates, seeds
    ("tiny", "adamw", (1e-3, 1.5e-3, 2.5e-3), 3),
    ("tiny", "distro-857", (2e-3, 3e-3, 4.5e-3, 7e-3), 3),
    ("tiny", "distro-3000", (3e-3, 4.5e-3), 3),
    ("wide", "adamw", (8e-4, 1.1e-3, 1.5e-3), 1),
    ("wide", "distro-857-version-1", (3e-3,), 1),
    ("crowd", "adamw", (5e-4, 1e-3, 2e-3, 4e-3), 1),
    ("crowd", "distro-857", (4.5e-3,), 1),
    ("crowd", "distro-857-version-1", (3e-3, 4.5e-3), 1),
    ("finetune", "adamw", (6e-5, 1.2e-4, 2.5e-4, 5e-4, 1e-3), 3),
    ("finetune", "distro-10000-version-1", (5e-4, 7.5e-4, 1.1e-3), 3),
    ("finetune-12", "adamw", (6e-5, 1.2e-4, 2.5e-4), 1),
    ("finetune-12", "distro-10000-version-1", (1.9e-4, 3.75e-4, 7.5e-4), 1),
    ("smollm2", "adamw", (1.2e-4,), 3),
    ("smollm2", "distro-10000", (6e-5, 1.2e-4, 2.4e-4), 3),
    ("smollm2-lora", "adamw", (1e-3, 2e-3, 4e-3), 3),
    ("smollm2-lora", "distro-100", (1e-3, 2e-3, 4e-3), 3),
    ("smollm2-lora", "distro-360", (4e-3,), 1),
    ("pythia", "adamw", (1.5e-5, 6e-5), 1),
    ("pythia", "distro-10000", (4.5e-5, 9e-5, 1.8e-4), 1),
    ("bpe-32", "adamw", (3e-3, 6e-3, 12e-3, 24e-3), 3),
    ("bpe-32", "distro-857", (3e-3, 6e-3, 12e-3), 3),
    ("bpe-32", "distro-3000", (3e-3, 6e-3), 3),
    ("bpe-64", "adamw", (4e-3, 8e-3, 16e-3), 3),
    ("bpe-64", "distro-857", (6e-3,), 3),
    ("bpe-64", "distro-3000", (3e-3, 6e-3), 3),
    ("bpe-96", "adamw", (4e-3, 8e-3), 3),
    ("bpe-96", "distro-857", (6e-3,), 3),
    ("bpe-96", "distro-3000", (6e-3,), 3),
    ("tiny", "distro-857-stateless-unwhitened", (3e-3,), 1),
    ("tiny", "muon", (2e-3, 4e-3, 8e-3), 3),
    ("tiny", "demo", (8e-4, 1.5e-3, 3e-3), 1),
    ("tiny", "sparseloco-15", (3e-3,), 1),
    ("tiny", "sparseloco-5", (1.5e-3, 3e-3, 6e-3, 12e-3), 3),
    ("tiny", "distro-857-stateless", (3e-3, 6e-3), 3),
    ("tiny", "distro-100-stateless", (3e-3,), 1),
    ("tiny", "distro-16-stateless", (3e-3,), 1),
    ("tiny", "distro-857-unwhitened", (3e-3,), 1),
    ("tiny", "distro-857-bf16-whitening", (4.5e-3,), 3),
    ("tiny", "distro-857-no-overlap", (3e-3,), 1),
    ("tiny", "distro-857-no-look-ahead", (3e-3,), 1),
    ("tiny", "distro-857-slow-half", (3e-3,), 1),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--text", type=Path, help="the text of the wide and finetune settings")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    def loss(setting: str, method: str, lr: float, seed: int) -> float:
        row = measure(setting, method, lr, seed, args.text, args.results)
        print(json.dumps(row), flush=True)
        return row["loss"]

    for setting, method, rates, seeds in PLAN:
        if setting in args.only:
            _, best = min((loss(setting, method, lr, 0), lr) for lr in rates)
            for seed in range(1, seeds):
                loss(setting, method, best, seed)


if __name__ == "__main__":
    main()
