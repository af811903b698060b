"""What runs the core's jobs beside the event loop, and how it gets data from the swarm."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from ...core.events import Ordered
from ...core.jobs import Job, Outcome
from ...net.pipeline.router import Pass, Passed
from ...protocol.manifest import Manifest
from ...protocol.reports import Report
from ...store.blobs import BlobMissing, BlobStore

MOST_AWAITED = 4_096


class SwarmBlobs:
    """A `BlobSource` for a worker's thread: it asks the node for shards, and waits while they come."""

    def __init__(
        self,
        manifest: Manifest,
        store: BlobStore,
        ask: Callable[[tuple[bytes, ...]], None],
        is_stalled: Callable[[bytes], bool],
    ) -> None:
        self.store = store
        self.closed = threading.Event()
        self._shards = frozenset(manifest.shards)
        self._asked: dict[bytes, None] = {}  # lately
        self._ask, self._is_stalled = ask, is_stalled

    def has(self, blob: bytes) -> bool:
        return self.store.has(blob)

    def prefetch(self, blobs: Iterable[bytes]) -> None:
        wanted = tuple(blobs)
        self._asked = dict.fromkeys([*wanted, *self._asked][:MOST_AWAITED])
        self._ask(wanted)

    def stream(self, blob: bytes) -> Iterator[bytes]:
        asked_at = -float("inf")
        while (blob in self._shards or blob in self._asked) and not self.store.has(blob):
            if time.monotonic() - asked_at > 1:
                asked_at = time.monotonic()
                self._ask((blob,))
            if self.closed.wait(0.02) or self._is_stalled(blob):
                raise BlobMissing(blob)
        return self.store.stream(blob)

    def read(self, blob: bytes) -> bytes:
        return b"".join(self.stream(blob))


Deliver = Callable[[Ordered | Outcome | Passed | Report | BaseException], None]


class Worker(Protocol):
    """Called on the event loop, so only `close` may block."""

    def start(self, manifest: Manifest, blobs: SwarmBlobs, deliver: Deliver, stage: int) -> None:
        """`deliver` takes each job's outcome, and reports, from any thread. An exception ends the node."""

    def submit(self, job: Job | Pass) -> None: ...

    def wrap_up(self) -> None: ...

    def close(self) -> None: ...
