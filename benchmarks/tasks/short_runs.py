"""Fine-tunes of several lengths with the default optimizer, in one process and with overlap.

For each it gives the held-out loss before and after, and how far a round's reported loss was from that of
the agreed weights on the same samples.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.tasks.corpora import prose
from benchmarks.tasks.swarms import toml
from distro_swarm.optim import Compressor, Contribution
from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.learner import Learner
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file

CONTEXT, SAMPLES, HELD_OUT_SAMPLES = 128, 2, 16


def measure(learner: Learner, rounds: int, peers: int) -> dict[str, float]:
    """The peers share one copy of the weights, and each has its own momentum."""
    manifest, learner.rounds = learner.manifest, rounds
    learner.load_weights(manifest.weights)
    compressors = [Compressor(learner.layout, "cpu") for _ in range(peers)]
    before, travelling, errors = learner.evaluate(HELD_OUT_SAMPLES).loss, [], []
    for slot in range(1, rounds + 1):
        updates, agreed = [], []
        for peer, learner._made_compressor in enumerate(compressors):
            updates.append(learner.compute(bytes([peer]), slot, look_ahead=True, should_stop=lambda: False))
            batch = learner.objective.batch(Draw(manifest.id, bytes([peer]), slot), range(SAMPLES))
            agreed.append(learner._measure([batch], lambda *_: None).loss)
        errors.append(fmean(update.loss for update in updates) / fmean(agreed) - 1)
        learner.apply(slot - 1, travelling)
        travelling = [Contribution(update.payload, update.tokens, 1) for update in updates]
    learner.apply(rounds, travelling)
    after = learner.evaluate(HELD_OUT_SAMPLES).loss
    return {"before": before, "after": after, "worst_error_of_reported_loss": max(errors, key=abs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", type=Path, help="default: Python's manual")
    parser.add_argument("--rounds", type=int, nargs="+", default=[1, 3, 10])
    parser.add_argument("--peers", type=int, nargs="+", default=[2])
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--lr", type=float, help="default: the run file's")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if not (data := args.data):
            (data := Path(folder, "data.txt")).write_text(prose(), encoding="utf-8")
        lora = {"lora_rank": args.lora_rank} if args.lora_rank else {}
        (path := Path(folder, "run.toml")).write_text(
            toml(
                model={"name": args.model, "context": CONTEXT, **lora},
                data={"path": str(data.resolve())},
                optimizer={"lr": args.lr} if args.lr else {},
                swarm={"token_cap": SAMPLES * CONTEXT},
            )
        )
        blobs = BlobStore(Path(folder, "blobs"))
        learner = Learner(build_manifest(load_run_file(path), blobs), blobs, torch.device("cpu"))
        for peers in args.peers:
            for rounds in args.rounds:
                figures = {key: round(value, 4) for key, value in measure(learner, rounds, peers).items()}
                print(json.dumps({"peers": peers, "rounds": rounds} | figures), flush=True)


if __name__ == "__main__":
    main()
