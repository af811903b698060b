"""A peer's own shards, kept apart from the blob store so that no request from the swarm can reach them."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator


class PrivateShards:
    """A `BlobSource` in one nameless temporary file, which vanishes however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._places: dict[bytes, tuple[int, int]] = {}

    def put(self, data: bytes) -> bytes:
        name = len(self._places).to_bytes(32)
        self._places[name] = self._file.seek(0, 2), len(data)
        self._file.write(data)
        return name

    def has(self, blob: bytes) -> bool:
        return blob in self._places

    def prefetch(self, blobs: Iterable[bytes]) -> None:
        """They are all here already."""

    def stream(self, blob: bytes) -> Iterator[bytes]:
        yield self.read(blob)

    def read(self, blob: bytes) -> bytes:
        start, size = self._places[blob]
        self._file.seek(start)
        return self._file.read(size)
