"""Keeps a run's assets and data shards on this disk: all of them on a bootstrap, a cache on a trainer."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from ...net.context import Context
from ...net.fetch.blobs import Downloads
from ...protocol.limits import MIB
from ..config import Config

MIRRORED_AT_ONCE = 2
LARGEST_SHARD_BYTES = 16 * MIB


class ShardCache:
    def __init__(self, context: Context, config: Config, downloads: Downloads, now: float) -> None:
        self._manifest = manifest = context.manifest
        self._config, self._blobs, self._downloads = config, context.blobs, downloads
        self._shards = frozenset(manifest.shards)
        self.lacking_assets: set[bytes] = set()
        self._cached: dict[bytes, int] = {}  # sizes, the longest unused first
        self._cached_bytes = 0
        self._needed: tuple[bytes, ...] = ()
        self._mirror_order = context.random.sample(manifest.shards, len(manifest.shards))
        self._mirroring: dict[bytes, None] = {}
        self.check_disk(now)

    def check_disk(self, now: float) -> None:
        for asset in self._manifest.assets:
            if not self._blobs.has(asset):
                self.fetch_asset(asset, now)
        self._unmirrored = deque(self._mirror_order)
        self._cached, self._cached_bytes = {}, 0
        for shard in filter(self._blobs.has, self._manifest.shards):
            self._note(shard)

    def fetch_asset(self, asset: bytes, now: float) -> None:
        self.lacking_assets.add(asset)
        self._downloads.start(
            asset, lambda _: self.lacking_assets.discard(asset), now, limit=self._manifest.asset_bytes
        )

    def need(self, shards: Iterable[bytes], now: float) -> None:
        self._needed = tuple(shard for shard in shards if shard in self._shards)
        for shard in self._needed:
            if self._blobs.has(shard):
                self._note(shard)
            else:
                self._fetch(shard, now)

    def _fetch(self, shard: bytes, now: float) -> None:
        limit = min(self._manifest.shard_bytes, LARGEST_SHARD_BYTES)
        self._downloads.start(shard, partial(self._on_whole, shard), now, limit=limit)

    def _note(self, shard: bytes) -> None:
        index = self._blobs.index(shard)
        self._cached_bytes -= self._cached.pop(shard, 0)
        self._cached[shard] = index.size if index else 0
        self._cached_bytes += self._cached[shard]

    def _on_whole(self, shard: bytes, now: float) -> None:
        self._mirroring.pop(shard, None)
        self._note(shard)
        while self._config.trains and self._cached_bytes > self._config.shard_bytes:
            oldest = next((one for one in self._cached if one != shard and one not in self._needed), None)
            if oldest is None:
                break
            self._cached_bytes -= self._cached.pop(oldest)
            self._blobs.delete(oldest, sparing=(*self._manifest.assets, *self._needed))
        if not self._config.trains:
            self.mirror(now)

    def mirror(self, now: float) -> None:
        for shard in [shard for shard in self._mirroring if self._downloads.is_stalled(shard, now)]:
            self._mirroring.pop(shard, None)
            self._unmirrored.append(shard)
            if shard not in self._needed:
                self._downloads.cancel(shard)
        budget = min(self._config.mirror_bytes, self._config.shard_bytes // 2)
        while self._unmirrored and len(self._mirroring) < MIRRORED_AT_ONCE:
            if self._config.trains and self._cached_bytes >= budget:
                return
            if (shard := self._unmirrored.popleft()) not in self._cached:
                self._mirroring[shard] = None
                self._fetch(shard, now)
