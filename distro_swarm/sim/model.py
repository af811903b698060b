"""A stand-in for a model, whose weights are a hash of everything that was applied to them."""

from collections.abc import Iterator
from pathlib import Path

from ..core import jobs
from ..protocol.codec import digest, pack
from ..protocol.limits import CHUNK_BYTES
from ..store.blobs import BlobMissing, BlobStore

History = dict[bytes, tuple[bytes, list[bytes]]]  # by state: the state before it, and the payloads between


class MemoryBlobs(BlobStore):
    def __init__(self) -> None:
        super().__init__(Path())
        self._chunks: dict[bytes, bytes] = {}

    def put_chunk(self, data: bytes) -> bytes:
        self._chunks[chunk := digest(data)] = data
        return chunk

    def has_chunk(self, chunk: bytes) -> bool:
        return chunk in self._chunks

    def chunk(self, chunk: bytes) -> bytes | None:
        return self._chunks.get(chunk)

    def delete_chunk(self, chunk: bytes) -> None:
        self._chunks.pop(chunk, None)

    def all_chunks(self) -> Iterator[bytes]:
        return iter(self._chunks)


def put_weights(blobs: BlobStore, state: bytes, size: int) -> bytes:
    """No two chunks are equal, as in real weights."""
    starts = range(0, size, CHUNK_BYTES)
    return blobs.put((state + at.to_bytes(8)).ljust(min(CHUNK_BYTES, size - at), b"\0") for at in starts)


class Model:
    def __init__(self, blobs: BlobStore, weight_bytes: int, history: History) -> None:
        self._blobs, self._weight_bytes, self._history = blobs, weight_bytes, history
        self.state = b""
        self._undo: list[bytes] = []

    def perform(self, job: jobs.Job) -> jobs.Outcome:
        match job:
            case jobs.Load(weights):
                try:
                    self.state, self._undo = self._blobs.read(weights)[:32], []
                except BlobMissing:
                    return jobs.Unreadable(weights)
            case jobs.Apply(round_, shares, depth, rounds):
                before = self.state
                self._undo = [*self._undo, before][-depth:] if depth else []
                named = sorted((share.payload[:32], share.tokens, share.staleness) for share in shares)
                self.state = digest(pack([before, round_, rounds, named]))
                self._history[self.state] = before, [payload for payload, _, _ in named]
            case jobs.Rewind(rounds):
                self.state = [self._undo.pop() for _ in range(rounds)][-1]
            case jobs.Save():
                return jobs.Saved(put_weights(self._blobs, self.state, self._weight_bytes))
            case _:
                return jobs.Measured(None)
        return jobs.Moved(self.state)
