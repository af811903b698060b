"""Time and peak memory of preparing 100 MB and 1 GB of text, each in a process of its own.

python -m benchmarks.tasks.preparation [--format txt|jsonl.gz] [--tokenizer distilbert/distilgpt2]
"""

import argparse
import gzip
import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.runfile import load_run_file
from distro_swarm.train.stdlib_text import stdlib_files


def documents(size: int) -> Iterator[str]:
    """The standard library over and over, numbered so that no two shards are the same blob."""
    texts = [path.read_text(encoding="utf-8") for path in stdlib_files()]
    for number, text in enumerate(itertools.cycle(texts)):
        if size <= 0:
            return
        yield f"# {number}\n{text}"
        size -= len(text.encode())


def write_corpus(path: Path, size: int) -> None:
    if path.suffix == ".txt":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(documents(size))
    else:
        with gzip.open(path, "wt", compresslevel=1) as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(size))


def prepare(run_file: Path) -> dict[str, float]:
    """Timed from the first byte read, so that importing torch does not flatter the ratio."""
    from distro_swarm.train.prepare import build_manifest

    started: list[tuple[float, float]] = []

    def note_start(label: str, done: int, total: int | None) -> None:
        if label == "Reading data" and not started:
            started.append((time.perf_counter(), time.process_time()))

    manifest = build_manifest(load_run_file(run_file), BlobStore(run_file.parent / "blobs"), note_start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": round(time.perf_counter() - started[0][0], 2),
        "cpu_seconds": round(time.process_time() - started[0][1], 2),
        "peak_mb": round(peak / 1e6),
        "tokens": manifest.sources[0].parts[0].tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=["txt", "jsonl.gz"], default="txt")
    parser.add_argument("--tokenizer", help="a Hugging Face name (default: bytes)")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    tokenizer = f"tokenizer = {json.dumps(args.tokenizer)}\nvocabulary = 65536" if args.tokenizer else ""
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(Path(scratch, f"corpus.{args.format}"), megabytes * 10**6)
            run_file = Path(scratch, "run.toml")
            run_file.write_text(
                f'[model]\npreset = "tiny"\n{tokenizer}\n[data]\npath = "corpus.{args.format}"'
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(
                    json.dumps({"megabytes": megabytes, **fresh.submit(prepare, run_file).result()}),
                    flush=True,
                )


if __name__ == "__main__":
    main()
