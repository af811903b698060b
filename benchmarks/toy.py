"""`make benchmarks`: runs every benchmark once at a toy size, to show that it still works.

The figures mean nothing. Those that use network namespaces need root.
"""

import argparse
import ast
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path

import psutil

FOLDER = Path(__file__).parent
MOST_SECONDS = 600
AT_ONCE = 3  # on two cores, since swarms mostly wait

# A module and its arguments, the longest first. {scratch} holds a small model and a copy of the kept results.
COMMANDS = [
    "gpu.check --toy --device cpu --out {scratch}/gpu-check.json",
    "swarm.slow_peer --rounds 1 --scale 0.1",
    "swarm.rehearsal --peers 3 --rounds 6",
    "swarm.rollback --rounds 160 --back-to 20",
    "swarm.stages loss size links --rounds 6 --round-seconds 2 --seconds 1 --megabits 50 --preset tiny",
    "swarm.streaming --preset tiny --tokens 512",
    "tasks.federated --rounds 2",
    "swarm.links busy --peers 2 --scale 20 --slowdown 1 --rounds 1",
    "swarm.relay --starts 1 --minutes 0.01 --round-seconds 0.1",
    "swarm.pace --rounds 20",
    "swarm.soak --rounds 140",
    "tasks.diffusion {scratch}/diffusion.png --rounds 2",
    "tasks.finetune chat --model {scratch}/base --rounds 2 --round-seconds 2",
    "tasks.fact --model {scratch}/base --most-steps 1 --lr 1e-3 --round-seconds 2",
    "tasks.privacy --rounds 2 --epsilon 8 --batch 4 --lr 1",
    "tasks.short_runs --model {scratch}/base --rounds 2",
    "audits --rounds 3 --peers 3 --honest-seeds 3",
    "open_runs crowd cheats honest --rounds 5 --crowd 2 --cheats censor --identities 2",
    "swarm.quality --rounds 3 --lr 1e-3",
    "swarm.caps --megabits 5 --seconds 1",
    "swarm.large_model --preset tiny --threads 1 --rounds 30",
    "tasks.preparation --megabytes 1",
    "optimizer.train toy distro-857 --lr 3e-3 --results {scratch}/toy.jsonl",
    "optimizer.ideas adamw product shaped merged every-fourth-round --rounds 3 --tokens 256"
    " --results {scratch}/ideas.jsonl",
    "optimizer.speed step --preset tiny",
    "optimizer.speed whitening --preset tiny",
    "optimizer.suite --only crowd --results {scratch}/results.jsonl",
    "optimizer.report --plot {scratch}/results.svg",
    "swarm.replay --preset tiny --peers 2",
    "swarm.traffic --rounds 6",
    "swarm.hub --peers 3",
    "swarm.sizes 3",
    "swarm.fixed_download 3 --round-payloads 1",
    "dashboard --peers 1 --rounds 100 --repeats 1",
]


def uncovered(folder, commands):
    """The programs that no command starts, even through another, and the other modules that none imports."""
    sources = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in folder.rglob("*.py")
        if path.stem not in ("__init__", Path(__file__).stem)
    }
    programs = {name for name, source in sources.items() if '__name__ == "__main__"' in source}
    left, reached = set(sources), {f"{folder.name}.{command.split()[0]}" for command in commands}
    while reached := reached & left:
        left -= reached
        for name in list(reached):
            for node in ast.walk(ast.parse(sources[name])):
                if isinstance(node, ast.Constant):  # the name of a module that it starts
                    reached.add(node.value)
                elif isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                    reached |= {base, *(f"{base}.{alias.name}" for alias in node.names)} - programs
    return sorted(left)


def run(command, scratch):
    """Whether it passed. The output of one that fails is printed."""
    module, *arguments = (word.format(scratch=scratch) for word in command.split())
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            [sys.executable, "-m", f"{FOLDER.name}.{module}", *arguments],
            cwd=FOLDER.parent,
            env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        with suppress(psutil.TimeoutExpired):
            process.wait(MOST_SECONDS)
        if process.is_running():
            process.send_signal(signal.SIGINT)  # so that it ends its nodes and says where it was
        passed = process.wait() == 0
        output.seek(0)
        print(
            f"{'passed' if passed else 'FAILED'} in {time.monotonic() - started:3.0f} s: {command}",
            flush=True,
        )
        if not passed:
            print(output.read()[-4000:], flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="MODULE", help="such as swarm.soak (default: all)")
    only = tuple(parser.parse_args().only)
    if missing := uncovered(FOLDER, COMMANDS):
        sys.exit(f"Nothing runs {', '.join(missing)}. Add a command to benchmarks/toy.py.")
    if not (chosen := [command for command in COMMANDS if command.startswith(only or "")]):
        parser.error("no benchmark has that name")
    from tests.train.small_models import save_model

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(AT_ONCE) as pool:
        save_model(Path(scratch), "llama", hidden_size=256, max_position_embeddings=128)
        shutil.copy(FOLDER / "optimizer/results.jsonl", scratch)
        failures = list(pool.map(lambda command: run(command, scratch), chosen)).count(False)
    sys.exit(f"{failures} of {len(chosen)} benchmarks failed." if failures else 0)


if __name__ == "__main__":
    main()
