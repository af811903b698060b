"""Answers to neighbours' requests."""

from collections import OrderedDict
from collections.abc import Iterable

from ...protocol.codec import digest
from ...protocol.limits import CHUNK_BYTES, PIECE_BYTES
from ...protocol.messages import Data, Missing, Packed, Seals, Streamed
from ...protocol.packing import pack_chunk
from ...store.blobs import BlobStore
from ...store.log import Log


class Replies:
    """What this disk has damaged counts as missing: a neighbour would take it for an attack."""

    def __init__(self, log: Log, blobs: BlobStore, cache_bytes: int) -> None:
        self._log, self._blobs = log, blobs
        self.unlogged: dict[bytes, bytes] = {}  # by hash: the records and pieces of unfinished updates
        self.derived: dict[bytes, bytes] = {}  # by hash: what a stage peer needs of a whole checkpoint
        self._most_cached = cache_bytes // PIECE_BYTES
        # A hub sends each piece to every neighbour, and must not read and hash it for each of them.
        self._cached: OrderedDict[bytes, Data] = OrderedDict()

    def plain(self, id_: bytes) -> Data | Missing:
        if data := self._cached.get(id_):
            return data
        if part := self.unlogged.get(id_) or self.derived.get(id_):
            return Data(part)
        data = self._from_log(id_)
        if data is None or digest(data.body) != id_:
            return Missing(id_) if (chunk := self._blobs.chunk(id_)) is None else Data(chunk)
        if len(data.body) + len(data.payload) <= PIECE_BYTES:
            self._cached[id_] = data
            if len(self._cached) > self._most_cached:
                self._cached.popitem(last=False)
        return data

    def streamed(self, update: bytes, part: bytes) -> Streamed | None:
        reply = self.plain(part)
        return Streamed(update, reply.body, reply.payload) if isinstance(reply, Data) else None

    def packed(self, id_: bytes) -> Data | Packed | Missing:
        reply = self.plain(id_)
        if isinstance(reply, Data) and not reply.payload and len(reply.body) <= CHUNK_BYTES:
            packed = pack_chunk(reply.body)
            return Packed(packed) if len(packed) < len(reply.body) else reply
        return reply

    def _from_log(self, id_: bytes) -> Data | None:
        log = self._log
        if body := log.piece(id_):
            return Data(body)
        if body := log.update_bytes(id_):
            return Data(body, log.sole_piece(update=id_))
        return Data(body) if (body := log.sole_piece(hash_=id_) or log.checkpoint_bytes(id_)) else None


def seals_after(known: Iterable[bytes], log: Log) -> Seals:
    shared = next((round_ for round_ in map(log.round_of, known) if round_ is not None), None)
    return Seals(() if shared is None else tuple(log.seals_after(shared)))
