"""Three stages on one device: how fast micro-batches pass, and whether their gradient is the model's."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from distro_swarm.train.compute.device import pick_device
from distro_swarm.train.data.sampling import Draw
from tests.train.runs import opened
from tests.train.test_stages import pass_through, stages_of

from .runs import found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=pick_device, default="auto")
    parser.add_argument("--preset", default="llama-150m")
    parser.add_argument("--passes", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = found(Path(folder), f"[model]\npreset = '{args.preset}'\nlayers = 6\n[swarm]\nstages = 3")
        learners, whole = stages_of(*run, args.device), opened(*run, args.device)
        pass_through(learners)
        started = time.monotonic()
        for _ in range(args.passes - 1):
            pass_through(learners)
        seconds, samples = time.monotonic() - started, learners[0].samples
        expected = whole.gradients_on(Draw(run[0].id, b"a", 1), range(samples))
    staged = {name: one for learner in learners for name, one in learner.engine.gradients().items()}
    pair = (torch.cat([grads[name].float().flatten() for name in expected]) for grads in (staged, expected))
    cosine = float(F.cosine_similarity(*pair, 0))
    tokens = samples * whole.objective.sample_tokens * (1 - 1 / args.passes)
    print(json.dumps({"tokens_a_second": round(tokens / seconds), "cosine": cosine, "passed": cosine > 0.99}))


if __name__ == "__main__":
    main()
