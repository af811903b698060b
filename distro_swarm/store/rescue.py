"""Writes out weights whose checkpoint record is lost, before a node clears their chunks away."""

from collections.abc import Container
from pathlib import Path

from ..protocol.reports import Notice
from .blobs import BlobStore
from .files import make_folder, replacing

_HEADER = b'{"__metadata__":{"format":"pt"}'  # after its length; data shards start otherwise


def rescue_weights(blobs: BlobStore, known: Container[bytes], folder: Path) -> list[Notice]:
    names = []
    for blob, index in blobs.all_blobs():
        if blob in known or not (index.size and (blobs.chunk(index.chunks[0]) or b"").startswith(_HEADER, 8)):
            continue
        if blobs.is_intact(blob):
            make_folder(folder)
            names.append(f"{blob.hex()[:16]}.safetensors")
            with replacing(folder / names[-1]) as file:
                file.writelines(blobs.stream(blob))
    message = (
        f"This home held weights of rounds that it has no record of. They are now in {folder}. "
        "If no other node has the run, start a new run from one of those files with [model] weights."
    )
    return [Notice("weights_rescued", message)] if names else []
