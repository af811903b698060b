"""The shards that a peer has in memory, and what it trains on when one cannot be had."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from ...protocol.errors import FormatError
from ...store.blobs import BlobMissing, BlobSource
from .shards import Items, decode_shard

T = TypeVar("T")


class OpenShards(Generic[T]):
    """`open_shard` checks a shard's items, raising `FormatError`, and returns what samples are cut from."""

    def __init__(self, blobs: BlobSource, open_shard: Callable[[Items], T]) -> None:
        self._blobs, self._open_shard = blobs, open_shard
        self._open: dict[bytes, T] = {}
        self._unusable: dict[bytes, Exception] = {}
        self.substitutions = 0

    def keep(self, shards: Iterable[bytes]) -> None:
        """Closes the others, and asks the swarm for those that are not open."""
        wanted = dict.fromkeys(shards)
        self._open = {shard: opened for shard, opened in self._open.items() if shard in wanted}
        self._unusable = {shard: error for shard, error in self._unusable.items() if shard in wanted}
        if absent := [shard for shard in wanted if shard not in self._open]:
            self._blobs.prefetch(absent)

    def exactly(self, shard: bytes) -> T:
        """For an audit. It is not kept open."""
        return self._open[shard] if shard in self._open else self._read(shard)

    def or_another(self, shard: bytes, among: Sequence[bytes], bits: int) -> T:
        opened = self._load(shard)
        return self._substitute(shard, among, bits) if opened is None else opened

    def _read(self, shard: bytes) -> T:
        return self._open_shard(decode_shard(self._blobs.stream(shard)))

    def _load(self, shard: bytes) -> T | None:
        if shard not in self._open:
            if isinstance(self._unusable.get(shard), FormatError):
                return None
            # After one fruitless wait, wait for nothing more while there is other data to train on.
            waited = any(isinstance(error, BlobMissing) for error in self._unusable.values())
            if waited and self._open and not self._blobs.has(shard):
                self._unusable[shard] = BlobMissing(shard)
                return None
            try:
                self._open[shard] = self._read(shard)
                self._unusable.pop(shard, None)
            except (BlobMissing, FormatError) as error:
                self._unusable[shard] = error.with_traceback(None)
                return None
        return self._open[shard]

    def _substitute(self, missing: bytes, among: Sequence[bytes], bits: int) -> T:
        if not self._open:
            start = bits % len(among)
            for shard in [*among[start:], *among[:start]]:
                if self._blobs.has(shard) and self._load(shard) is not None:
                    break
            else:
                raise self._unusable[missing]
        self.substitutions += 1
        return list(self._open.values())[(bits >> 40) % len(self._open)]
