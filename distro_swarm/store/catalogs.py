"""The blobs that a run's data is made of."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ..protocol.data import Catalog, DataSource, Shard
from ..protocol.errors import FormatError
from .blobs import BlobMissing, BlobStore


def index_blobs(sources: Iterable[DataSource]) -> set[bytes]:
    """Catalogs and held-out shards."""
    blobs = (blob for one in sources for blob in (one.held_out, *(part.catalog for part in one.parts)))
    return set(filter(None, blobs))


def shards_of(blobs: BlobStore, source: DataSource) -> Iterator[tuple[Shard, str]]:
    """Those whose catalog is on this disk, each with its file on the web, if it has one."""
    for part in source.parts:
        with suppress(BlobMissing, FormatError):
            catalog = Catalog.decode(blobs.read(part.catalog))
            for shard in catalog.shards:
                has_file = shard.slice and shard.slice.file < len(catalog.files)
                yield shard, catalog.files[shard.slice.file] if shard.slice and has_file else ""


def data_blobs(blobs: BlobStore, sources: Iterable[DataSource]) -> set[bytes]:
    sources = list(sources)
    return index_blobs(sources) | {shard.blob for one in sources for shard, _ in shards_of(blobs, one)}
