"""A stand-in for a model, whose weights are a hash of everything that was applied to them."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random

from ..core import chores, jobs
from ..ledger.deal import Hand
from ..node.worker.executor import Executor
from ..optim.contribution import Contribution
from ..protocol.codec import digest, pack
from ..protocol.limits import CHUNK_BYTES
from ..protocol.manifest import Manifest
from ..protocol.standing import Standing
from ..store.blobs import BlobStore

FIRST_STATE = bytes(32)
_FILLING = Random(0).randbytes(CHUNK_BYTES)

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

    def _discard(self, chunks: set[bytes]) -> None:
        for chunk in chunks:
            self.delete_chunk(chunk)

    def all_chunks(self) -> Iterator[bytes]:
        return iter(self._chunks)


def put_weights(blobs: BlobStore, state: bytes, size: int) -> bytes:
    """No two chunks are equal, and none can be packed."""
    starts = range(0, size, CHUNK_BYTES)
    heads = ((state + at.to_bytes(8), min(CHUNK_BYTES, size - at)) for at in starts)
    return blobs.put(head + _FILLING[len(head) : length] for head, length in heads)


def replay(executor: Executor, chore: chores.Replay) -> chores.Replayed:
    """A bootstrap's chore, done as jobs."""
    steps: list[jobs.Load | jobs.Apply] = [jobs.Load(chore.weights)]
    for job in steps + [replace(job, undo_depth=0) for job in chore.rounds]:
        if not isinstance(outcome := executor.perform(job), jobs.Moved):
            return chores.Replayed(None, str(outcome), chore.is_for_rollback)
    saved = executor.perform(jobs.Save())
    assert isinstance(saved, jobs.Saved)
    return chores.Replayed(saved.weights, "", chore.is_for_rollback)


class Model:
    """What `Executor` needs of a model."""

    lock = nullcontext()
    stage = 0

    def __init__(self, manifest: Manifest, blobs: BlobStore, weight_bytes: int, history: History) -> None:
        self.manifest, self._blobs, self._weight_bytes, self._history = manifest, blobs, weight_bytes, history
        self.state, self.rounds, self.standing = b"", manifest.rules.rounds, Standing()

    def load_weights(self, blob: bytes) -> None:
        self.state = self._blobs.read(blob)[:32]

    def save_weights(self, store: BlobStore) -> bytes:
        return put_weights(store, self.state, self._weight_bytes)

    def apply(self, round: int, contributions: Sequence[Contribution]) -> None:
        before, named = self.state, sorted((one.payload[:32], *one[1:]) for one in contributions)
        self.state = digest(
            pack([before, round, self.rounds, self.standing.settings, self.standing.schedule, named])
        )
        self._history[self.state] = before, [payload for payload, _, _ in named]

    def checksum(self) -> bytes:
        return self.state

    def stage_checksums(self) -> tuple[bytes, ...]:
        return ()

    def snapshot(self, spare: object = None) -> bytes:
        return self.state

    def restore(self, snapshot: object) -> None:
        assert isinstance(snapshot, bytes)
        self.state = snapshot

    def is_snapshot_due(self, rounds: int, payload_bytes: int) -> bool:
        return rounds >= 3

    def held_out_loss(self) -> None:
        return None

    def losses_by_source(self, standing: Standing) -> dict[str, float]:
        return {}

    def prepare(
        self, standing: Standing, payload_bytes: int | None, hand: Hand | None, basis: int | None = None
    ) -> None:
        self.standing = standing

    def put_back(self, payload: bytes) -> None:
        """It has no momentum."""
