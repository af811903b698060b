"""A peer's ranks after the first. They hold a shard of the model, and do as they are told."""

import gc
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ...protocol.errors import UserError
from ...protocol.manifest import Manifest
from ...store.blobs import BlobStore
from ..data.sources import no_progress
from ..tasks.catalog import open_objective
from .device import release_memory, use_threads
from .fsdp import Shard
from .ranks import Ranks, explaining_lost_ranks


def follow(ranks: Ranks, threads: int | None) -> None:
    use_threads(threads)
    with tempfile.TemporaryDirectory() as folder, explaining_lost_ranks():
        blobs, shard = BlobStore(Path(folder)), None
        order = ranks.hear()

        def chunks() -> Iterator[bytes]:
            nonlocal order
            while (order := ranks.hear())[0] == "chunk":
                yield order[1]

        while order[0] != "exit":
            if order[0] == "asset":
                blobs.put(chunks())
                continue
            if order[0] in ("open", "close"):
                shard = None
            if order[0] == "open":
                cpu = torch.device("cpu")
                objective = open_objective(Manifest.decode(order[1]), blobs, cpu, None, None, no_progress)
                shard = Shard(objective, ranks, order[2])
                del objective
            elif shard:
                getattr(shard, order[0])(*order[1:])
            else:
                gc.collect()
                release_memory(ranks.device)
            order = ranks.hear()


def main(device: str, store: str, rank: str, count: str, threads: str) -> int:
    try:
        ranks = Ranks(torch.device(device), init_method=store, rank=int(rank), world_size=int(count))
        follow(ranks, int(threads))
    except UserError as error:
        print(f"Rank {rank} stops: {error.cause}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
