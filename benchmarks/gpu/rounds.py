"""Times real rounds on a device: the optimizer's step alone, and whole rounds with the model."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from distro_swarm.core import jobs
from distro_swarm.node.worker.executor import Executor
from distro_swarm.node.worker.memory_manager import MemoryManager
from distro_swarm.optim import Compressor, Contribution, Layout, Recipe, apply_round, checksum
from distro_swarm.optim.backend import use_kernels
from distro_swarm.train.compute.device import pick_device
from distro_swarm.train.compute.memory import DeviceMemory
from distro_swarm.train.llama import PRESETS, Llama

from ..optimizer.speed import seconds
from .runs import open_learner, payloads, unweighted_run

PEERS = 32
# Dense 16-bit products with fp32 sums, by the end of the card's name.
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "H100 PCIe": 756, "RTX 4090": 165, "RTX 3090": 71}


def step(device, preset):
    """With 16-bit gradients and a lean momentum, 8 bytes a parameter."""
    with torch.device("meta"):
        shapes = {name: tuple(one.shape) for name, one in Llama(PRESETS[preset]).named_parameters()}
    weights = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    grads, times = {name: weight.bfloat16() for name, weight in weights.items()}, {}
    for label, whiten in (("compress_ms", False), ("compress_whitened_ms", True)):
        layout = Layout(shapes, Recipe.pretraining(whiten=whiten))
        compressor = Compressor(layout, device, is_lean=True)
        times[label] = seconds(lambda compressor=compressor: compressor.compress(grads), device, 3)
        del compressor
    updates = [Contribution(payload, 1, 0) for payload in payloads(layout, PEERS)]
    times["apply_ms"] = seconds(lambda: apply_round(layout, weights, updates, 1e-3), device, 3)
    times["checksum_ms"] = seconds(lambda: checksum(weights), device, 3)
    times["step_ms"] = times["compress_ms"] + times["apply_ms"]
    return {label: round(1e3 * taken, 1) for label, taken in times.items()}


def whole_rounds(device, preset, round_seconds, limit, compiles, streams):
    """The first round compiles and sizes the batches. The second is timed, with nothing overlapped."""
    shape, memory = PRESETS[preset], DeviceMemory(device, limit)
    with tempfile.TemporaryDirectory() as folder:
        run = unweighted_run(Path(folder), preset, round_seconds)
        manager = MemoryManager(run[0], memory, lambda _: None, applies_on_cpu=False, must_stream=streams)
        learner = manager.open(lambda one: open_learner(run, device, mode=one, memory=memory))
        learner.objective.is_worth_compiling &= compiles
        executor = Executor(learner, run[1])
        others = [Contribution(payload, 1, 0) for payload in payloads(learner.layout, PEERS - 1)]

        def one_round(number, should_stop):
            update = manager.train(
                learner, lambda: learner.compute(b"", number, look_ahead=True, should_stop=should_stop)
            )
            executor.perform(jobs.Apply(number, [*others, Contribution(update.payload, 1, 0)], 1, 1000))
            return update

        batches = iter(range(10**6))
        one_round(1, lambda: next(batches) >= 6)
        started = time.monotonic()
        update = one_round(2, lambda: time.monotonic() - started > round_seconds)
        taken = time.monotonic() - started
    # Causal attention needs half of the scores. Recomputed activations do not count.
    per_token = 6 * (
        shape.parameters - shape.vocabulary * shape.width + shape.layers * shape.context * shape.width
    )
    tflops, name = (
        per_token * update.tokens / taken / 1e12,
        torch.cuda.get_device_name(device) if device.type == "cuda" else "",
    )
    peak = next((value for ending, value in PEAK_TFLOPS.items() if name.endswith(ending)), None)
    return {
        "mode": learner.mode.name,
        "checkpointing": learner.engine.is_checkpointing,
        "micro_batch": learner.micro_batches.size,
        "memory_failures": learner.memory_failures,
        "peak_gb": round(memory.highest / 1e9, 2),
        "round_seconds": round(taken, 1),
        "loss": round(update.loss, 3),
        "tokens_a_second": round(update.tokens / taken),
        "tflops": round(tflops, 2),
        "share_of_peak": peak and round(tflops / peak, 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["step", "rounds"])
    parser.add_argument("--device", type=pick_device, default="auto")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--preset", choices=PRESETS, default="llama-1.2b")
    parser.add_argument("--round-seconds", type=float, default=20)
    parser.add_argument("--max-gb", type=float, default=0)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    result = {"preset": args.preset, "kernels": use_kernels(args.device, args.kernels).name}
    if args.what == "step":
        result |= step(args.device, args.preset)
    else:
        limit = int(args.max_gb * 1e9) or None
        result |= whole_rounds(
            args.device, args.preset, args.round_seconds, limit, not args.no_compile, args.stream
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
