"""Content-addressed storage: one file for each chunk, checked against its name whenever it is read."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ..protocol.blob import BlobIndex
from ..protocol.codec import digest
from ..protocol.errors import FormatError
from ..protocol.limits import CHUNK_BYTES
from .files import read_file, remove, write_atomically


def in_chunks(parts: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    pending = bytearray()
    for part in parts:
        view = memoryview(part).cast("B") if len(part) else memoryview(b"")
        while view:
            room = CHUNK_BYTES - len(pending)
            pending += view[:room]
            view = view[room:]
            if len(pending) == CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    if pending:
        yield bytes(pending)


def name_of(parts: Iterable[bytes | memoryview], name_chunk: Callable[[bytes], bytes] = digest) -> bytes:
    """The name of the blob that these parts make."""
    hashes, size = bytearray(), 0
    for chunk in in_chunks(parts):
        hashes += name_chunk(chunk)
        size += len(chunk)
    return name_chunk(BlobIndex(size, bytes(hashes)).encode())


class BlobMissing(Exception):
    """A blob is absent or damaged here, and could not be had from the swarm in time."""

    def __init__(self, blob: bytes) -> None:
        super().__init__(f"blob {blob.hex()[:12]} is missing or damaged")
        self.blob = blob


class BlobSource(Protocol):
    """Where training gets its data: a `BlobStore`, or a running node that also asks the swarm."""

    def has(self, blob: bytes) -> bool:
        """Whether all of it is on this disk."""

    def prefetch(self, blobs: Iterable[bytes]) -> None:
        """Starts fetching these, in order, and returns at once."""

    def stream(self, blob: bytes) -> Iterator[bytes]:
        """Its chunks. A running node waits while a download makes progress, then raises `BlobMissing`."""

    def read(self, blob: bytes) -> bytes:
        """All of `stream`."""


class BlobStore:
    """Safe to share between threads. Chunks are not synced to disk: a torn one fails its hash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.has_met_damage = False  # set by a read that finds a torn chunk; a node clears it
        self._unwanted: set[bytes] = set()  # chunks that count as deleted, and whose files are still there
        self._lock, self._deleting = threading.Lock(), ThreadPoolExecutor(1, "deleting")

    def _path(self, chunk: bytes) -> str:
        name = chunk.hex()
        return f"{self.folder}{os.sep}{name[:2]}{os.sep}{name[2:]}"

    def close(self) -> None:
        self._deleting.shutdown()

    def put_chunk(self, data: bytes) -> bytes:
        chunk = digest(data)
        with self._lock:
            self._unwanted.discard(chunk)
        if self.chunk(chunk) is None:
            path = self._path(chunk)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                write_atomically(path, data, sync=False)
            except PermissionError:  # on Windows, if another thread has just stored it and is reading it
                if self.chunk(chunk) is None:
                    raise
        return chunk

    def sync(self) -> None:
        if hasattr(os, "sync"):
            os.sync()

    def has_chunk(self, chunk: bytes) -> bool:
        return chunk not in self._unwanted and os.access(self._path(chunk), os.F_OK)

    def chunk(self, chunk: bytes) -> bytes | None:
        if chunk in self._unwanted or (data := read_file(self._path(chunk))) is None:
            return None
        if digest(data) != chunk:
            self.delete_chunk(chunk)  # so that it is fetched again
            self.has_met_damage = True
            return None
        return data

    def delete_chunk(self, chunk: bytes) -> None:
        remove(self._path(chunk))

    def all_chunks(self) -> Iterator[bytes]:
        for path in self.folder.glob("[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 62):
            yield bytes.fromhex(path.parent.name + path.name)

    def all_blobs(self) -> Iterator[tuple[bytes, BlobIndex]]:
        """Every blob whose index is here."""
        for chunk in list(self.all_chunks()):
            if os.path.getsize(self._path(chunk)) != CHUNK_BYTES:  # spares reading nearly all of them
                with suppress(FormatError):
                    if index := self.index(chunk):
                        yield chunk, index

    def put(self, parts: bytes | Iterable[bytes | memoryview]) -> bytes:
        """Stores the concatenation of `parts`, a chunk at a time, and returns the blob's name."""
        return name_of([parts] if isinstance(parts, bytes) else parts, self.put_chunk)

    def index(self, blob: bytes) -> BlobIndex | None:
        data = self.chunk(blob)
        return None if data is None else BlobIndex.decode(data)

    def has(self, blob: bytes) -> bool:
        index = self.index(blob)
        return index is not None and all(map(self.has_chunk, index.chunks))

    def is_intact(self, blob: bytes) -> bool:
        """Reads all of it, and so drops every torn chunk."""
        index = self.index(blob)
        return index is not None and not self._count_lacking(index.chunks)

    def _count_lacking(self, chunks: Iterable[bytes]) -> int:
        return sum(self.chunk(chunk) is None for chunk in chunks)

    def size(self, blobs: Iterable[bytes]) -> int:
        return sum(index.size for index in map(self.index, blobs) if index)

    def _parts(self, blobs: Iterable[bytes]) -> set[bytes]:
        parts = set()
        for blob in blobs:
            with suppress(FormatError):
                parts.add(blob)
                parts.update(index.chunks if (index := self.index(blob)) else ())
        return parts

    def delete(self, blob: bytes, *, sparing: Iterable[bytes]) -> None:
        """Blobs may share chunks, so name the ones that must stay whole."""
        self._discard(self._parts([blob]) - self._parts(sparing))

    def _discard(self, chunks: set[bytes]) -> None:
        def delete_files() -> None:
            for chunk in chunks:
                with self._lock:
                    if chunk in self._unwanted:
                        self.delete_chunk(chunk)
                        self._unwanted.remove(chunk)

        self._unwanted.update(chunks)
        self._deleting.submit(delete_files)

    def sweep(self, *, sparing: Iterable[bytes]) -> None:
        """Deletes every chunk that is not part of these blobs."""
        wanted = self._parts(sparing)
        for chunk in list(self.all_chunks()):
            if chunk not in wanted:
                self.delete_chunk(chunk)

    def prefetch(self, blobs: Iterable[bytes]) -> None:
        """A store on its own has nowhere to fetch from."""

    def stream(self, blob: bytes) -> Iterator[bytes]:
        index = self.index(blob)
        if index is None:
            raise BlobMissing(blob)
        chunks = iter(index.chunks)
        for chunk in chunks:
            data = self.chunk(chunk)
            if data is None:
                self._count_lacking(chunks)  # drops the other torn ones, so that one download heals it
                raise BlobMissing(blob)
            yield data

    def read(self, blob: bytes) -> bytes:
        return b"".join(self.stream(blob))
