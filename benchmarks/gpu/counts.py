"""What a round asks of a card and of its host, outside the forward and backward passes. Needs no GPU.

A real peer runs on the pretend GPU with tensors that have only shapes, so the host's work is real and the
card's is counted. At 1.2B, the cards that keep their weights on the host need 14 GB of memory.
"""

import argparse
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import torch

from distro_swarm.core import jobs
from distro_swarm.node.resources.budget import choose_mode
from distro_swarm.node.worker.executor import Executor
from distro_swarm.optim import backend
from distro_swarm.optim.contribution import Contribution
from distro_swarm.protocol.limits import GIB
from distro_swarm.train.llama import PRESETS
from tests.pretend_gpu import CUDA, PretendGPU

from .runs import open_learner, payloads, unweighted_run

PRODUCTS = ("bmm", "baddbmm", "mm", "addmm")
EVENTS = "wait for an earlier event"


class TimedGPU(PretendGPU):
    """Keeps the time spent on pretending apart from the host's own."""

    pretending = 0.0

    def _call(self, function, arguments, options):
        started, copied = time.process_time(), self.copied
        result = super()._call(function, arguments, options)
        if self.copied == copied and any(
            isinstance(one, torch.Tensor) and one.is_meta for one in (result, *arguments)
        ):
            self.pretending += time.process_time() - started
        return result

    def reading(self):
        products, events = sum(self.operations[name] for name in PRODUCTS), self.operations[EVENTS]
        return {
            "operations": self.operations.total() - products - events,
            "products": products,
            "waits": self.waits,
            "event_waits": events,
            "copied_gb": self.copied / 1e9,
            "host_seconds": time.process_time() - self.pretending,
        }


def count(run, gigabytes, peers, rounds):
    """The first round is left out. It alone runs the model, for the peak of memory."""
    with TimedGPU(gigabytes * GIB, shapes_only=True) as gpu:
        backend._chosen[CUDA, "triton"] = backend.Kernels("triton", backend._load("triton", CUDA))
        mode = choose_mode(run[0], gigabytes * GIB, is_gpu=True)
        learner = open_learner(run, CUDA, mode=mode)
        learner.objective.is_worth_compiling = False
        gpu.spacing = learner.layout.positions * 2 // learner.layout.code.count
        shares = [Contribution(payload, 1, 0) for payload in payloads(learner.layout, peers)]
        executor, readings = Executor(learner, run[1]), []

        def only_gradients(batches, factor):
            before = gpu.operations.copy()
            for parameter in learner.parameters.values():
                parameter.grad = torch.empty_like(parameter)
            loss, gpu.operations = torch.empty((), device=CUDA), before
            return loss, 1

        for number in range(1, rounds + 2):
            stops = iter([False] * (number == 1) + [True])  # the second micro-batch holds the gradients too
            learner.compute(b"", number, look_ahead=True, should_stop=stops.__next__)
            executor.perform(jobs.Apply(number, shares, 1, 1000))
            readings.append(gpu.reading())
            learner.engine.run = only_gradients
    costs = {key: [b[key] - a[key] for a, b in pairwise(readings)] for key in readings[0]}
    return {
        "card_gb": gigabytes,
        "mode": mode.name,
        "checkpointing": learner.engine.is_checkpointing,
        "peak_gb": round(gpu.highest / 1e9, 2),
        **{key: round(mean(values), 2) for key, values in costs.items()},
        "median_copied_gb": round(median(costs["copied_gb"]), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="llama-1.2b")
    parser.add_argument("--cards", type=int, nargs="+", default=[24, 16, 12, 8], metavar="GB")
    parser.add_argument("--peers", type=int, default=32)
    parser.add_argument("--rounds", type=int, help="default: as many as lie between two copies for undoing")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        run = unweighted_run(Path(folder), args.preset)
        for gigabytes in args.cards:
            rounds = args.rounds or (4 if choose_mode(run[0], gigabytes * GIB, is_gpu=True).is_split else 18)
            print(json.dumps(count(run, gigabytes, args.peers, rounds)), flush=True)


if __name__ == "__main__":
    main()
