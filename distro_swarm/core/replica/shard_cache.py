"""Keeps a run's assets and data shards on this disk: all of them on a bootstrap, a cache on a trainer."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from ...ledger.changes import sources_in
from ...net.context import Context
from ...net.fetch.blobs import Downloads
from ...net.orders import OrderBook
from ...protocol.data import DataSource
from ...protocol.limits import MIB
from ...protocol.reports import Notice
from ...protocol.urls import is_allowed, origin_of
from ...store.catalogs import index_blobs, shards_of
from .. import chores
from ..config import Config

MIRRORED_AT_ONCE = 2
FROM_THE_WEB_AT_ONCE = 2  # the other chores need threads too
LARGEST_SHARD_BYTES = 16 * MIB


class ShardCache:
    def __init__(
        self,
        context: Context,
        config: Config,
        downloads: Downloads,
        orders: OrderBook,
        act: Callable[[chores.GetShard], None],
        now: float,
    ) -> None:
        self._manifest, self._ledger, self._random = context.manifest, context.ledger, context.random
        self._config, self._blobs, self._downloads = config, context.blobs, downloads
        self._orders, self._act, self._report = orders, act, context.report
        self.lacking_assets: set[bytes] = set()
        self._sources: list[DataSource] = []
        self._indexes: set[bytes] = set()  # catalogs and held-out shards, which every node keeps
        self._shards: dict[bytes, chores.GetShard | None] = {}  # with the way to get each from the web
        self._cached: dict[bytes, int] = {}  # sizes, the longest unused first
        self._cached_bytes = 0
        self._needed: tuple[bytes, ...] = ()
        self._mirroring: dict[bytes, None] = {}
        self._from_web: dict[bytes, chores.GetShard] = {}  # the first few are under way
        self._said: set[str] = set()
        self.check_disk(now)

    @property
    def blobs_in_use(self) -> set[bytes]:
        return {*self._manifest.assets, *self._indexes, *self._shards}

    def check_disk(self, now: float) -> None:
        for asset in self._manifest.assets:
            if not self._blobs.has(asset):
                self.fetch_asset(asset, now)
        self._sources, self._shards = self._listed_sources(), {}
        self._cached, self._cached_bytes = {}, 0
        self._read_catalogs(now)

    def _listed_sources(self) -> list[DataSource]:
        """With those of the orders that have yet to land."""
        standing = self._ledger.head.standing
        waiting = (order.source for order in self._orders.recent if order.sequence > standing.orders)
        return [*sources_in(standing, self._manifest), *filter(None, waiting)]

    def follow(self, now: float) -> None:
        """Takes up new data, and lets go of the parts that a stream has dropped."""
        if (sources := self._listed_sources()) != self._sources:
            self._sources = sources
            self._read_catalogs(now)

    def _read_catalogs(self, now: float) -> None:
        old_shards, old_indexes, self._indexes = self._shards, self._indexes, index_blobs(self._sources)
        self._shards, streamed = dict.fromkeys(self._manifest.shards), set()
        for source in self._sources:
            for shard, url in shards_of(self._blobs, source):
                is_open = url and shard.slice and self._may_open(url)
                self._shards[shard.blob] = chores.GetShard(shard, url) if is_open else None
                streamed.update([shard.blob] * bool(source.bookmark))
        for blob in (old_shards.keys() | old_indexes) - self.blobs_in_use:
            self._downloads.cancel(blob)
            self._mirroring.pop(blob, None)
            self._delete(blob)
        for blob in self._indexes.difference(self._manifest.assets):
            if not self._blobs.has(blob):
                self._downloads.start(blob, self._read_catalogs, now, limit=LARGEST_SHARD_BYTES)
        for blob in self._shards:
            if blob not in old_shards and self._blobs.has(blob):
                self._note(blob)
        lacking = [one for one in self._shards if not (self._config.trains and one in streamed)]
        self._unmirrored = deque(self._random.sample(lacking, len(lacking)))

    def _may_open(self, url: str) -> bool:
        if is_allowed(url, self._config.allowed_sources):
            return True
        self._say_once(
            "source_not_allowed",
            f"Some of this run's data is also at {origin_of(url)}. This node gets it from the swarm. "
            "To spare the host's uplink, start it with --allow-source and that address.",
        )
        return False

    def _say_once(self, kind: str, message: str) -> None:
        if kind not in self._said and self._config.trains:
            self._said.add(kind)
            self._report(Notice(kind, message))

    def fetch_asset(self, asset: bytes, now: float) -> None:
        if asset not in self._manifest.assets:
            return  # the worker asks for data itself
        self.lacking_assets.add(asset)
        self._downloads.start(
            asset, lambda _: self.lacking_assets.discard(asset), now, limit=self._manifest.asset_bytes
        )

    def need(self, blobs: Iterable[bytes], now: float) -> None:
        self._needed = tuple(blobs)
        for blob in self._needed:
            if blob in self._indexes or blob in self._manifest.assets:
                continue
            if self._blobs.has(blob):
                self._note(blob)
            else:
                self._fetch(blob, now)

    def _fetch(self, shard: bytes, now: float) -> None:
        if chore := self._shards.get(shard):
            if shard not in self._from_web and len(self._from_web) < FROM_THE_WEB_AT_ONCE:
                self._act(chore)
            self._from_web[shard] = chore
        else:
            self._downloads.start(shard, partial(self._on_whole, shard), now, limit=LARGEST_SHARD_BYTES)

    def on_got(self, result: chores.GotShard, now: float) -> None:
        del self._from_web[result.blob]
        if len(self._from_web) >= FROM_THE_WEB_AT_ONCE:
            self._act(list(self._from_web.values())[FROM_THE_WEB_AT_ONCE - 1])
        if not result.problem:
            self._on_whole(result.blob, now)
        elif result.blob in self._shards:
            self._say_once("source_failed", f"{result.problem} This node asks the swarm instead.")
            self._shards[result.blob] = None
            self._fetch(result.blob, now)

    def _note(self, shard: bytes) -> None:
        index = self._blobs.index(shard)
        self._cached_bytes -= self._cached.pop(shard, 0)
        self._cached[shard] = index.size if index else 0
        self._cached_bytes += self._cached[shard]

    def _delete(self, blob: bytes) -> None:
        self._cached_bytes -= self._cached.pop(blob, 0)
        self._blobs.delete(
            blob, sparing=(*self._manifest.assets, *self._indexes, *set(self._needed) - {blob})
        )

    def _on_whole(self, shard: bytes, now: float) -> None:
        self._mirroring.pop(shard, None)
        self._note(shard)
        while self._config.trains and self._cached_bytes > self._config.shard_bytes:
            oldest = next((one for one in self._cached if one != shard and one not in self._needed), None)
            if oldest is None:
                break
            self._delete(oldest)
        if not self._config.trains:
            self.mirror(now)

    def mirror(self, now: float) -> None:
        for shard in [shard for shard in self._mirroring if self._downloads.is_stalled(shard, now)]:
            self._mirroring.pop(shard, None)
            self._unmirrored.append(shard)
            if shard not in self._needed:
                self._downloads.cancel(shard)
        config = self._config
        budget = (
            min(config.mirror_bytes, config.shard_bytes // 2) if config.trains else config.archived_data_bytes
        )
        while self._unmirrored and len(self._mirroring) < MIRRORED_AT_ONCE:
            if self._cached_bytes >= budget:
                return
            if (shard := self._unmirrored.popleft()) not in self._cached:
                self._mirroring[shard] = None
                self._fetch(shard, now)
