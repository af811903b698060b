"""`make gpu-check`: tests and measures this machine's GPU, and writes one file of results.

It uses no network. Each part is a process of its own, so that one that fails or is slow costs only itself.
"""

import argparse
import json
import platform
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch

from distro_swarm import UserError, __version__
from distro_swarm.node.resources.hardware import device_name
from distro_swarm.optim.backend import use_kernels
from distro_swarm.train.compute.device import pick_device
from distro_swarm.train.compute.memory import DeviceMemory

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 560
TESTS = ["tests/optim", *(f"tests/train/test_{name}.py" for name in ("gpu_rounds", "small_cards", "stages"))]


def parts(device, preset, is_toy):
    """Each part's name, arguments to Python and most seconds. The most telling come first."""
    place = ["--device", str(device)]
    timed = [
        "-m",
        "benchmarks.gpu.rounds",
        *place,
        "--preset",
        preset,
        "--round-seconds",
        "0.2" if is_toy else "20",
    ]
    chosen = {
        "cuda": "(cuda or real or this_card) and not tf32",
        "mps": "mps",
        "cpu": "golden_bits and fast",
    }[device.type]
    tests = [
        "-m",
        "pytest",
        "-q",
        "--tb=line",
        "-rf",
        "-p",
        "no:cacheprovider",
        *TESTS[: 1 if is_toy else None],
        "-k",
        chosen,
    ]
    # The step alone takes 10 bytes a parameter, which a smaller card has only for a smaller model.
    small = ["--preset", "llama-150m"] if not is_toy and DeviceMemory(device).room() < 13e9 else []
    return [
        (
            "swarm",
            ["-m", "benchmarks.gpu.mixed", *place, "--rounds", "4" if is_toy else "20"],
            150 if is_toy else 80,
        ),
        ("tests", tests, 150),
        ("step", [*timed, "step", *small], 45),
        ("rounds", [*timed, "rounds"], 110),
        ("rounds_in_8_gb", [*timed, "rounds", "--max-gb", "7.5"], 110),
        ("rounds_streamed", [*timed, "rounds", "--max-gb", "4", "--stream"], 110),
        (
            "stages",
            ["-m", "benchmarks.gpu.stages", *place, "--preset", "tiny" if is_toy else "llama-150m"],
            45,
        ),
        ("rounds_uncompiled", [*timed, "rounds", "--no-compile"], 70),
        ("counts", ["-m", "benchmarks.gpu.counts", "--preset", preset, "--cards", "24", "--rounds", "2"], 40),
    ]


def run_part(arguments, limit):
    started = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=limit, check=False
        )
    except subprocess.TimeoutExpired:
        return {"passed": None, "output": f"stopped after {limit:.0f} s"}
    result = {"passed": done.returncode == 0, "seconds": round(time.monotonic() - started)}
    if done.returncode == 0 and "pytest" not in arguments:
        return result | json.loads(done.stdout.splitlines()[-1])
    output = (done.stdout + done.stderr * bool(done.returncode))[-4000:]
    return result | {"output": output.replace(str(ROOT), ".").replace(str(Path.home()), "~")}


def describe(device):
    started = time.monotonic()
    kernels = use_kernels(device)
    wanted = ("torch", "triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows", "numba")
    return {
        "distro-swarm": __version__,
        "system": platform.platform(),
        "python": platform.python_version(),
        "libraries": {one.name: one.version for one in distributions() if one.name in wanted},
        "device": device_name(device),
        "device_gb": round(DeviceMemory(device).ceiling / 1e9, 1),
        "host_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "threads": torch.get_num_threads(),
        "self_test": {
            "kernels": kernels.name,
            "fallback": kernels.fallback,
            "seconds": round(time.monotonic() - started, 1),
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try this command on a CPU")
    args, deadline = parser.parse_args(), time.monotonic() + TOTAL_SECONDS
    try:
        if (device := pick_device(args.device)).type == "cpu" and not args.toy:
            device = pick_device("cuda")
        results = describe(device)
    except UserError as error:
        sys.exit(str(error))
    failed = []
    for name, arguments, limit in parts(device, "tiny" if args.toy else "llama-1.2b", args.toy):
        results[name] = run_part(arguments, max(0, min(limit, deadline - time.monotonic())))
        if results[name]["passed"] is False or (args.toy and not results[name]["passed"]):
            failed.append(name)
        print(name, json.dumps(results[name]), flush=True)
        args.out.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {args.out}. It names this machine's hardware and software, and nothing else of yours.")
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
