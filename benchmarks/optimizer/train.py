"""One method on one setting, at some learning rates and seeds. Results are kept, so nothing runs twice.

python -m benchmarks.optimizer.train tiny adamw --lr 1e-3 2e-3 --seed 0 1 2
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from distro_swarm.optim import backend

from . import baselines
from .problems import SETTINGS, Problem
from .swarm import distro, whitening_in_bf16

RESULTS = Path(__file__).with_name("results.jsonl")
METHODS: dict[str, Callable[[Problem, float], float]] = {
    "adamw": baselines.adamw,
    "muon": baselines.muon,
    "demo": partial(baselines.demo, per_tile=8),
    "sparseloco-15": partial(baselines.sparse_loco, steps=15, per_tile=137),
    "sparseloco-5": partial(baselines.sparse_loco, steps=5, per_tile=37),
    "distro-100": partial(distro, compression=100),
    "distro-360": partial(distro, compression=360),
    "distro-857": partial(distro, compression=857),
    "distro-3000": partial(distro, compression=3_000),
    "distro-10000": partial(distro, compression=10_000),
    "distro-10000-version-1": partial(distro, compression=10_000, version=1),
    "distro-857-version-1": partial(distro, compression=857, version=1),
    "distro-857-stateless": partial(distro, compression=857, stateless=True),
    "distro-100-stateless": partial(distro, compression=100, stateless=True),
    "distro-16-stateless": partial(distro, compression=16, stateless=True),
    "distro-857-stateless-unwhitened": partial(distro, compression=857, stateless=True, whiten=False),
    "distro-857-unwhitened": partial(distro, compression=857, whiten=False),
    "distro-857-bf16-whitening": partial(whitening_in_bf16, compression=857),
    "distro-857-no-overlap": partial(distro, compression=857, overlap=False),
    "distro-857-no-look-ahead": partial(distro, compression=857, overlap=False, look_ahead=False),
    "distro-857-slow-half": partial(distro, compression=857, slow_by=7),
}


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure(
    setting: str, method: str, lr: float, seed: int, text: Path | None, results: Path
) -> dict[str, Any]:
    key = {"setting": setting, "method": method, "lr": lr, "seed": seed}
    if SETTINGS[setting].own_text and text:
        key["text"] = text.name
    for row in read_results(results):
        if key.items() <= row.items():
            return row
    backend.COMPILE_FROM_PARAMETERS = 0  # over thousands of updates the kernels pay for a small model too
    started = time.process_time()
    problem = Problem(SETTINGS[setting], seed, text)
    row = key | {"initial_loss": round(problem.held_out_loss(), 4)} if problem.setting.finetune else dict(key)
    update_bytes = METHODS[method](problem, lr)
    row["loss"] = round(problem.held_out_loss(), 4)
    row["ratio"] = round(2 * sum(p.numel() for p in problem.parameters.values()) / update_bytes, 1)
    row["cpu_seconds"] = round(time.process_time() - started)
    with results.open("a") as file:
        print(json.dumps(row), file=file)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--lr", type=float, nargs="+", required=True)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--text", type=Path, help="the text of the wide and finetune settings")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    for seed in args.seed:
        for lr in args.lr:
            print(
                json.dumps(measure(args.setting, args.method, lr, seed, args.text, args.results)), flush=True
            )


if __name__ == "__main__":
    main()
