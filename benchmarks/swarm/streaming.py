"""One update's time when a model that fits is streamed, against when it is held whole."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.runs import found
from distro_swarm.optim import Contribution
from distro_swarm.train.compute.device import pick_device
from distro_swarm.train.compute.memory_modes import ROOMY, STREAMED
from distro_swarm.train.compute.spill import Spill
from tests.train.runs import compute, opened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=pick_device, default="cpu")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--tokens", type=int, default=16_384)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        swarm = f"[swarm]\ntoken_cap = {args.tokens}\nround_seconds = 3600"
        run = found(folder, f"[model]\npreset = '{args.preset}'\n{swarm}")
        learners = {
            "whole": opened(*run, args.device, mode=ROOMY),
            "streamed": opened(*run, args.device, mode=STREAMED),
            "streamed from files": opened(*run, args.device, mode=STREAMED, spill=Spill(folder, 0)),
        }
        seconds = {name: [] for name in learners}
        for round_ in (1, 2, 3):
            for name, learner in learners.items():
                started = time.monotonic()
                update = compute(learner, round_, look_ahead=True)
                seconds[name].append(time.monotonic() - started)
            for learner in learners.values():
                learner.apply(round_, [Contribution(update.payload, update.tokens, 0)])
        assert len({learner.checksum() for learner in learners.values()}) == 1
    print(f"{run[0].parameters:,} parameters, {update.tokens:,} tokens, the best of three")
    for name, taken in seconds.items():
        print(f"{name}: {min(taken):.1f} s, {min(seconds['whole']) / min(taken):.0%} of the speed")


if __name__ == "__main__":
    main()
