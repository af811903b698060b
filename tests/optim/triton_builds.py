"""Compiles every kernel for the cards named, with no card here, and prints what their assembly holds.

It runs as a program, since Triton cannot both interpret and compile in one process.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from distro_swarm.optim import Compressor, Contribution, apply_round, backend, checksum
from distro_swarm.optim.gpu import launching
from tests.optim.samples import layout_of, payload
from tests.pretend_gpu import CUDA, PretendGPU

FUSED = re.compile(r"\bfma\.\S*f32|\bmad\.\S*f32|\bv_\w*(?:fma|mac|mad)\w*_f32")


def launches():
    """As a round makes them: fp32 on lines of whole runs, and 16 bits on lines of another width."""
    found = {}

    def note(kernel, programs, *arguments, **constants):
        found[kernel.__name__, constants.get("ALIGNED"), constants.get("KIND")] = kernel, arguments, constants

    with PretendGPU(shapes_only=True):
        backend._chosen[CUDA, "triton"] = backend.Kernels("triton", backend._load("triton", CUDA))
        launching.launch = note
        for shape, dtype in (((128, 64), torch.float32), ((128, 40), torch.float16)):
            layout, weights = layout_of({"": shape}, 50, whiten=False), {"": torch.zeros(shape, device=CUDA)}
            compressor = Compressor(layout, CUDA, is_lean=dtype != torch.float32)
            compressor.compress({"": weights[""].to(dtype)})
            list(compressor.looked_ahead(weights, 0.01, dtype=dtype))
            apply_round(layout, weights, [Contribution(payload(layout, ""), 1, 0)], 0.01)
            checksum(weights)
    return found.values()


def assembly(kernel, arguments, constants, card, **options):
    target = GPUTarget("hip", card, 32) if card.startswith("gfx") else GPUTarget("cuda", int(card[3:]), 32)
    options = launching.OPTIONS | options | {name: one for name, one in constants.items() if name.islower()}
    constants = {name: value for name, value in constants.items() if name.isupper()}
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    built = triton.compile(source, target, options).asm
    return built["amdgcn" if card.startswith("gfx") else "ptx"]


def main(cards):
    for card in cards:
        for kernel, arguments, constants in launches():
            row = {"card": card, "kernel": kernel.__name__}
            row["fused"] = len(FUSED.findall(assembly(kernel, arguments, constants, card)))
            if kernel.__name__ == "step" and constants["ALIGNED"]:
                allowed = assembly(kernel, arguments, constants, card, enable_fp_fusion=True)
                row["fused_if_allowed"] = len(FUSED.findall(allowed))
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
