"""How the dashboard's cost grows with rounds and peers: python -m benchmarks.dashboard

The swarm is made up; the observer, the history file and the encoders are the real ones.
"""

import argparse
import gzip
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import msgspec

from distro_swarm.dashboard.metrics import render_metrics
from distro_swarm.dashboard.observer.history import History
from tests.dashboard.scene import Scene, keys

Work = Callable[[], object]


def milliseconds(work: Work) -> float:
    began = time.thread_time()
    work()
    return 1000 * (time.thread_time() - began)


def measure(scene: Scene, peers: int) -> dict[str, float]:
    authors, path = keys(peers), scene.folder / "history.db"
    scene.grow(1, authors, seconds=0.5)
    recording = milliseconds(scene.poll)
    snapshot = scene.snapshot()
    assert snapshot.stats.swarm.trainers == peers

    def encode() -> bytes:
        return gzip.compress(msgspec.json.encode(snapshot.stats), 4)

    return {
        "Record a round, ms": recording,
        "Take a snapshot, ms": milliseconds(scene.snapshot),
        "Encode `/api/stats`, ms": milliseconds(encode),
        "Encode `/metrics`, ms": milliseconds(lambda: render_metrics(snapshot.stats)),
        "One peer's page, ms": milliseconds(lambda: snapshot.detail(authors[0])),
        "Open the history, ms": milliseconds(lambda: History(path).close()),
        "`/api/stats`, gzipped, kB": len(encode()) / 1000,
    }


def columns_in(folder: Path, sizes: list[tuple[int, int]], repeats: int) -> list[dict[str, float]]:
    """The sizes take turns, so that other work on the machine weighs on all alike."""
    scenes = []
    for peers, rounds in sizes:
        (home := folder / f"{peers}-{rounds}").mkdir()
        scene = Scene(home, rounds=2 * rounds, staleness=16, checkpoint_every=100)
        scene.crowd(peers, rounds)
        scenes.append((scene, peers))
    turns = [[measure(*one) for one in scenes] for _ in range(repeats)]
    columns = []
    for (scene, _), samples in zip(scenes, zip(*turns, strict=True), strict=True):
        scene.stop()
        column = {name: median(sample[name] for sample in samples) for name in samples[0]}
        columns.append(column | {"History on disk, kB": (scene.folder / "history.db").stat().st_size / 1000})
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=10, help="of the smallest swarm")
    parser.add_argument("--rounds", type=int, default=1_000, help="of the shortest run")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    sizes = [
        (args.peers, args.rounds),
        (100 * args.peers, args.rounds),
        (100 * args.peers, 100 * args.rounds),
    ]
    with tempfile.TemporaryDirectory() as folder:
        columns = columns_in(Path(folder), sizes, args.repeats)
    heads = " | ".join(f"{peers:,} peers, {rounds:,} rounds" for peers, rounds in sizes)
    print(f"| | {heads} | 100× the peers | 100× the rounds |\n|---{'|--:' * 5}|")
    for name in columns[0]:
        few, many, long = (column[name] for column in columns)
        print(f"| {name} | {few:,.1f} | {many:,.1f} | {long:,.1f} | {many / few:.1f}× | {long / many:.1f}× |")


if __name__ == "__main__":
    main()
