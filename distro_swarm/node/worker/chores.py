"""Does the core's chores on a real home. Any thread may call it, and torch is loaded only when needed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from ...core import chores, jobs
from ...optim.contribution import Contribution
from ...protocol.codec import digest
from ...protocol.errors import FormatError, UserError
from ...protocol.limits import CHUNK_BYTES
from ...protocol.manifest import Manifest
from ...protocol.reports import Notice, Report
from ...store.blobs import BlobMissing, in_chunks
from ...store.home import Home
from ...store.log import LogDamaged, StoredPayload
from .pacing import paced

T = TypeVar("T")


class Stopped(Exception):
    """The node is stopping, and the chore's result is not wanted."""


class Chores:
    def __init__(
        self, home: Home, report: Callable[[Report], None], *, uses_hugging_face: bool = False
    ) -> None:
        """`report` is called from the chores' threads."""
        self._home, self._report, self._uses_hugging_face = home, report, uses_hugging_face
        self.stop = threading.Event()

    @property
    def _manifest(self) -> Manifest:
        assert self._home.manifest is not None
        return self._home.manifest

    def perform(self, chore: chores.Chore) -> chores.Result:
        match chore:
            case chores.Sync():
                self._home.log.sync()
                return chores.Synced()
            case chores.Recreate(blob):
                with suppress(FormatError):  # an origin is only a hint
                    self._recreate(blob)
                return chores.Recreated(blob)
            case chores.GetShard(shard, url):
                from ...train.data.web import fetch_shard

                try:
                    fetch_shard(shard, url, self._home.blobs)
                except UserError as error:
                    return chores.GotShard(shard.blob, error.cause)
                return chores.GotShard(shard.blob)
        try:
            return chores.Replayed(self.replay(chore), "", chore.is_for_rollback)
        except (BlobMissing, FormatError, LogDamaged, MemoryError) as error:
            return chores.Replayed(None, str(error) or type(error).__name__, chore.is_for_rollback)

    def _until_stopped(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self.stop.is_set():
                raise Stopped
            yield item

    def replay(self, chore: chores.Replay) -> bytes:
        from ...train.streamed_replay import replayed
        from .threads import fit_threads

        fit_threads(self._manifest)
        blobs = self._home.blobs
        steps = self._until_stopped(chore.rounds)
        rounds = ((job.round, job.rounds, _mapped_shares(job), job.standing) for job in steps)
        return blobs.put(
            self._until_stopped(replayed(self._manifest, blobs.stream(chore.weights), rounds, chore.stage))
        )

    def _recreate(self, blob: bytes) -> None:
        from ...train.origins import HubFiles, recreated
        from ...train.replica import file_unit

        blobs, hub = self._home.blobs, HubFiles(may_download=self._uses_hugging_face)
        if (index := blobs.index(blob)) is None or blobs.has(blob):
            return
        manifest, progress, hashes = self._manifest, paced(self._report), set(index.chunks)
        sizes = {stage.weights: stage.chunks * CHUNK_BYTES for stage in manifest.stages}
        pieces = (
            piece
            for origin in manifest.origins_of(blob)
            for piece in recreated(origin, sizes.get(origin.blob, index.size), hub, file_unit(manifest))
        )
        for done, chunk in enumerate(self._until_stopped(in_chunks(pieces)), 1):
            if digest(chunk) in hashes:
                blobs.put_chunk(chunk)
            progress("Making the first weights", done, len(index.hashes) // 32)
        if hub.problem:
            self._report(Notice("hugging_face", f"{hub.problem} This node asks the swarm instead."))


def _mapped_shares(job: jobs.Apply) -> list[Contribution]:
    assert isinstance(job.shares, jobs.StoredShares)
    return [
        Contribution(_mapped(stored), tokens, staleness) for stored, tokens, staleness in job.shares.parts
    ]


def _mapped(stored: StoredPayload) -> bytes:
    from ...train.streamed_replay import mapped

    if stored.file is None:
        return stored.read()
    try:
        return stored.checked(mapped(stored.file, stored.update.size))
    except RuntimeError as error:  # torch's word for a file that is missing or short
        raise LogDamaged(str(error)) from None
