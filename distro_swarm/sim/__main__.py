"""`python -m distro_swarm.sim`: plays many seeds, or traces one."""

import argparse
import multiprocessing
import statistics
import sys
from functools import partial

from .scenario import Outcome, Scenario


def _play(with_orders: bool, seed: int) -> tuple[int, Outcome | str]:
    try:
        return seed, Scenario(seed, with_orders=with_orders).play()
    except Exception as error:
        return seed, f"{type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m distro_swarm.sim", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--trace", type=int, metavar="SEED", help="replay one seed, printing what happens")
    parser.add_argument("--orders", action="store_true", help="the host also gives orders of every kind")
    args = parser.parse_args()
    if args.trace is not None:
        print(Scenario(args.trace, print, with_orders=args.orders).play())
        return 0
    landed, failures = [], 0
    with multiprocessing.Pool(args.processes) as pool:
        for seed, outcome in pool.imap(
            partial(_play, args.orders), range(args.first, args.first + args.seeds), chunksize=4
        ):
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
