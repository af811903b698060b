"""The cost of a step. Imports no network library.

python -m benchmarks.optimizer.speed step          against DeMo and fused AdamW, then 10× parameters and peers
python -m benchmarks.optimizer.speed whitening     as a share of a round on llama-1.2b's shapes

benchmarks.gpu.rounds times the step of a whole model.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from msgspec.structs import replace
from torch import Tensor

from distro_swarm.optim import Compressor, Contribution, Layout, Recipe, apply_round, checksum
from distro_swarm.train.llama import PRESETS, Block, LlamaShape, rotary_angles

from . import baselines

UPDATES = 32

Tensors = dict[str, Tensor]


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The median after a warm-up. On one CPU thread it is CPU time, which other programs do not inflate."""
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    readings = []
    for _ in range(repeats + 1):
        work()
        getattr(torch, device.type).synchronize()
        readings.append(clock())
    return statistics.median(later - earlier for earlier, later in pairwise(readings))


def random_tensors(shapes: dict[str, tuple[int, ...]], device: torch.device) -> Tensors:
    return {name: torch.randn(shape, device=device) for name, shape in shapes.items()}


def squares(count: int, side: int, device: torch.device) -> Tensors:
    return random_tensors({str(index): (side, side) for index in range(count)}, device)


def compressor_for(grads: Tensors, whiten: bool, damp: bool = False) -> Compressor:
    shapes = {name: tuple(grad.shape) for name, grad in grads.items()}
    recipe = replace(Recipe.pretraining(whiten=whiten), damp=damp)
    return Compressor(Layout(shapes, recipe), next(iter(grads.values())).device)


def distro_step(grads: Tensors, updates: int, damp: bool = False) -> Callable[[], None]:
    """Compress and code one update, then decode and apply `updates` different ones."""
    compressor = compressor_for(grads, whiten=False, damp=damp)
    weights = {name: torch.randn_like(grad) for name, grad in grads.items()}
    others = [Contribution(compressor.compress(grads), 1, 0) for _ in range(updates - 1)]
    return lambda: apply_round(
        compressor.layout, weights, [Contribution(compressor.compress(grads), 1, 0), *others], 1e-3
    )


def demo_step(grads: Tensors) -> Callable[[], None]:
    """With 8 coefficients a tile, about as many as DisTrO sends, and no coding."""
    tensors = []
    for grad in grads.values():
        momentum = torch.zeros_like(grad)
        others = [baselines.demo_compress(momentum, grad, 1e-3, 8) for _ in range(2)]
        others = [
            ((others[n % 2][0] + 97 * n) % baselines.TILE**2, others[n % 2][1]) for n in range(UPDATES - 1)
        ]
        tensors.append((torch.randn_like(grad), momentum, grad, others))

    def step() -> None:
        for weight, momentum, grad, others in tensors:
            baselines.demo_apply(
                weight, [baselines.demo_compress(momentum, grad, 1e-3, 8), *others], 1e-3, 0.1
            )

    return step


def adamw_step(grads: Tensors) -> Callable[[], object]:
    parameters = [torch.randn_like(grad).requires_grad_() for grad in grads.values()]
    for parameter, grad in zip(parameters, grads.values(), strict=True):
        parameter.grad = grad
    return torch.optim.AdamW(parameters, fused=True).step


def compare_steps(shape: LlamaShape, device: torch.device) -> None:
    def report(label: str, grads: Tensors, work: Callable[[], object]) -> float:
        taken = seconds(work, device)
        each = 1e9 * taken / len(grads) / shape.width**2
        print(f"{label:44} {1e3 * taken:8.1f} ms {each:6.2f} ns per parameter")
        return taken

    grads = squares(8, shape.width, device)
    demo = report(f"DeMo, 8 matrices, {UPDATES} updates", grads, demo_step(grads))
    adamw = report("Fused AdamW, 8 matrices", grads, adamw_step(grads))
    ours = report(f"DisTrO, 8 matrices, {UPDATES} updates", grads, distro_step(grads, UPDATES))
    print(f"DisTrO is {demo / ours:.1f}× as fast as DeMo and takes {ours / adamw:.1f}× AdamW's time")
    report("The same with damping", grads, distro_step(grads, UPDATES, damp=True))
    report("Checksum, 8 matrices", grads, partial(checksum, grads))
    report(
        "Look-ahead, 8 matrices",
        grads,
        partial(compressor_for(grads, False).look_ahead, grads, squares(8, shape.width, device), 1e-3),
    )
    report(f"DisTrO, 8 matrices, {10 * UPDATES} updates", grads, distro_step(grads, 10 * UPDATES))
    grads = squares(80, shape.width, device)
    report(f"DisTrO, 80 matrices, {UPDATES} updates", grads, distro_step(grads, UPDATES))


def whitening_share(shape: LlamaShape, device: torch.device) -> None:
    """Times one of the model's identical layers, on one sequence."""
    layer = Block(shape).to(device)
    x = torch.randn(1, shape.context, shape.width, device=device, requires_grad=True)
    angles = rotary_angles(shape.context, shape.width // shape.heads, device)

    def forward_and_backward() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            output = layer(x, *angles)
        output.sum().backward()

    per_token = seconds(forward_and_backward, device, 1) / shape.context
    grads = {name: torch.randn_like(parameter) for name, parameter in layer.named_parameters()}
    whitened, bare = (
        seconds(partial(compressor_for(grads, w).compress, grads), device, 1) for w in (True, False)
    )
    print(f"One layer: {1e3 * per_token:.2f} ms per token, whitening {whitened - bare:.2f} s")
    for tokens in (4096, 16_384, 65_536):
        share = (whitened - bare) / (tokens * per_token + whitened)
        print(f"{tokens:6,} tokens per update: {share:.1%} of a round")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["step", "whitening"])
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--preset", choices=PRESETS, default="llama-1.2b", help="whose shapes are timed")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    {"step": compare_steps, "whitening": whitening_share}[args.what](PRESETS[args.preset], args.device)


if __name__ == "__main__":
    main()
