"""Three peers with private code, prose and tables, against each alone on as many tokens as all three.

python -m benchmarks.tasks.federated
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.tasks.corpora import write_private_sets
from benchmarks.tasks.swarms import toml, train
from tests.harness import Swarm

TOKENS_PER_ROUND = 1_536


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Swarm(scratch) as swarm:
        paths = write_private_sets(Path(scratch))
        for name, sets in {"shared": paths, **{path.stem: [path] for path in paths}}.items():
            run_file = toml(
                run={"rounds": args.rounds},
                model={"preset": "tiny"},
                data={"private": True, "held_out": "held_out"},
                swarm={"min_peers": len(sets), "token_cap": TOKENS_PER_ROUND // len(sets)},
            )
            outcome = train(swarm, name, run_file, [["--data", path] for path in sets])
            measured = swarm.command(
                "eval", "--home", outcome.home, "--device", "cpu", "--threads", 1, "--json"
            )
            loss = round(measured.wait_for("evaluated")["loss"], 4)
            print(json.dumps({"model": name, "combined_loss": loss, **outcome.summary}), flush=True)


if __name__ == "__main__":
    main()
