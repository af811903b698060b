"""`python -m distro_swarm.sim`: plays many seeds, or traces one."""

import argparse
import multiprocessing
import statistics
import sys

from .scenario import Outcome, Scenario


def _play(seed: int) -> tuple[int, Outcome | str]:
    try:
        return seed, Scenario(seed).play()
    except Exception as error:
        return seed, f"{type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m distro_swarm.sim", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--trace", type=int, metavar="SEED", help="replay one seed, printing what happens")
    args = parser.parse_args()
    if args.trace is not None:
        print(Scenario(args.trace, print).play())
        return 0
    landed, failures = [], 0
    with multiprocessing.Pool(args.processes) as pool:
        for seed, outcome in pool.imap(_play, range(args.first, args.first + args.seeds), chunksize=4):
            if isinstance(outcome, str):
                failures += 1
                print(f"seed {seed}: {outcome} (replay it with --trace {seed})", flush=True)
            else:
                landed.append(outcome.share_landed)
    print(
        f"{failures} of {args.seeds} seeds failed; {statistics.fmean(landed or [0]):.1%} of updates landed."
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
