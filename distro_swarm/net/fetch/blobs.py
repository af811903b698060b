"""Downloads blobs, chunk by chunk, from every neighbour at once. What is on disk is never fetched twice."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from ...protocol.blob import BlobIndex
from ...protocol.errors import FormatError
from ...protocol.limits import CHUNK_BYTES
from ...protocol.messages import Data
from ...store.blobs import BlobStore
from .requests import Fetcher

MAX_ACTIVE = 8
CHUNKS_AHEAD = 128


@dataclass
class Download:
    on_whole: Callable[[float], None]
    progress_at: float
    limit: int  # a blob that claims to be larger is never fetched
    size: int | None = None
    lacking: deque[bytes] = field(default_factory=deque)
    asked: set[bytes] = field(default_factory=set)
    lacked_by: set[bytes] = field(default_factory=set)  # neighbours that have said so

    @property
    def done(self) -> int:
        return max(0, (self.size or 0) - (len(self.lacking) + len(self.asked)) * CHUNK_BYTES)


class Downloads:
    def __init__(
        self,
        blobs: BlobStore,
        fetcher: Fetcher,
        stall_seconds: float,
        with_origin: Iterable[bytes] = (),
        recreate: Callable[[bytes], None] = lambda blob: None,
    ) -> None:
        """A blob with an origin is handed to `recreate` once, and fetched only after `on_recreated`."""
        self._blobs, self._fetcher = blobs, fetcher
        self._with_origin, self._recreate = set(with_origin), recreate
        self.recreating: set[bytes] = set()
        self.stall_seconds = stall_seconds
        self.by_blob: dict[bytes, Download] = {}  # the first few are active

    def start(
        self, blob: bytes, on_whole: Callable[[float], None], now: float, *, limit: int, first: bool = False
    ) -> None:
        """`on_whole` is called from a later `tick` or reply, never from here."""
        download = self.by_blob.setdefault(blob, Download(on_whole, now, limit))
        download.on_whole = on_whole
        if first:
            self.by_blob = {blob: download} | self.by_blob
        if not download.asked and download.size is None and blob in islice(self.by_blob, MAX_ACTIVE):
            self._open(blob, download)

    def cancel(self, blob: bytes) -> None:
        if download := self.by_blob.pop(blob, None):
            for chunk in download.asked:
                self._fetcher.cancel(chunk, blob)

    def is_stalled(self, blob: bytes, now: float) -> bool:
        download = self.by_blob.get(blob)
        if download is None or blob in self.recreating:
            return False
        return now - download.progress_at > self.stall_seconds

    def note_delivery(self, peer: bytes, now: float) -> None:
        """A download that waits its turn behind others is not stalled, if this source may have it."""
        for download in self.by_blob.values():
            if peer not in download.lacked_by:
                download.progress_at = now

    def note_missing(self, peer: bytes, blob: bytes) -> None:
        if download := self.by_blob.get(blob):
            download.lacked_by.add(peer)

    def on_recreated(self, blob: bytes, now: float) -> None:
        self.recreating.discard(blob)
        if download := self.by_blob.get(blob):
            download.progress_at = now

    def resume(self, now: float) -> None:
        """Time without any neighbour is not held against a download."""
        for download in self.by_blob.values():
            download.progress_at = now

    def tick(self, now: float) -> None:
        for blob, download in list(islice(self.by_blob.items(), MAX_ACTIVE)):
            if len(self.by_blob) > MAX_ACTIVE and download.asked and self.is_stalled(blob, now):
                self.cancel(blob)  # to the back, so that what nobody has cannot block the rest
                self.by_blob[blob] = replace(download, size=None, lacking=deque(), asked=set())
            elif not download.asked and blob in self.by_blob:
                if download.size is None:
                    self._open(blob, download)
                self._advance(blob, download, now)

    def _open(self, blob: bytes, download: Download) -> None:
        try:
            index = self._blobs.index(blob)
        except FormatError:
            return  # the name is not a blob's: it stays stalled
        if index is None:
            download.lacking.append(blob)
        else:
            self._plan(blob, download, index)
        self._ask(blob, download)

    def _plan(self, blob: bytes, download: Download, index: BlobIndex) -> None:
        if index.size > download.limit or blob in self.recreating:
            return
        if blob in self._with_origin:
            self._with_origin.remove(blob)
            self.recreating.add(blob)
            self._recreate(blob)
            return
        download.size = index.size
        download.lacking.extend(one for one in dict.fromkeys(index.chunks) if not self._blobs.has_chunk(one))

    def _ask(self, blob: bytes, download: Download) -> None:
        while download.lacking and len(download.asked) < CHUNKS_AHEAD:
            download.asked.add(chunk := download.lacking.popleft())
            self._fetcher.fetch_bulk(chunk, blob, blob, partial(self._on_chunk, blob, download))

    def _advance(self, blob: bytes, download: Download, now: float) -> None:
        self._ask(blob, download)
        if not download.asked and download.size is not None:
            del self.by_blob[blob]
            download.on_whole(now)

    def _on_chunk(self, blob: bytes, download: Download, chunk: bytes, data: Data, now: float) -> None:
        if self.by_blob.get(blob) is not download:
            return
        if chunk == blob:
            self._plan(blob, download, BlobIndex.decode(data.body))
        elif len(data.body) > CHUNK_BYTES:
            raise FormatError("it sent an oversized chunk")
        self._blobs.put_chunk(data.body)
        download.asked.discard(chunk)
        download.progress_at = now
        self._advance(blob, download, now)
