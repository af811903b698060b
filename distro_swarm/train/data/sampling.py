"""Which sample a peer trains on, where the log deals none: in private data, and in a run of release 0.1.

It is a pure function of the run, the author, the slot and the sample's number. A small corpus is sampled
uniformly. In a large one a peer reads through a few *lanes*, each of which stays on one shard for about an
hour. A slot's first samples use the first lanes only, so a slow peer fetches a few shards an hour.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...ledger.deal import Hand
from ...protocol.data import DataSource
from ...store.blobs import BlobSource
from ..requirements import private_data_needed
from ..spec import Extent
from .open_shards import OpenShards
from .shards import Items

SMALL_CORPUS_SHARDS = 16
LANES_PER_GROUP = 8
MAX_GROUPS = 16
LANE_SECONDS = 3_600

T = TypeVar("T")


@dataclass(frozen=True)
class Draw:
    run: bytes
    author: bytes
    slot: int
    is_audit: bool = False  # another peer's draw, made again to check its update
    hand: Hand | None = None  # without one, it takes samples at random
    has_receipt: bool = False

    def number(self, purpose: str, *values: int) -> int:
        """63 random bits, the same on every machine."""
        seed = self.run + self.author + f"{purpose}{values}".encode()
        return int.from_bytes(hashlib.sha256(seed).digest()[:8]) >> 1


@dataclass(frozen=True)
class Corpus:
    """A peer's data. It has an extent, or sources, or nothing to train on."""

    blobs: BlobSource
    shards: tuple[bytes, ...]
    extent: Extent | None
    held_out: Items | None
    round_seconds: float
    sources: tuple[DataSource, ...] = ()  # that the run was founded with


class Sampler(Generic[T]):
    def __init__(self, corpus: Corpus, open_shard: Callable[[Items], T], sample_items: int) -> None:
        self._shards, self._open = corpus.shards, OpenShards(corpus.blobs, open_shard)
        self._extent = corpus.extent or Extent(0, 0)
        group_samples = max(1, LANES_PER_GROUP * self._extent.per_shard // sample_items)
        hourly_slots = int(LANE_SECONDS / corpus.round_seconds)
        self._lane_slots = max(4, min(hourly_slots, group_samples // LANES_PER_GROUP))
        self._group_samples = max(1, group_samples // self._lane_slots)  # so a shard is read about once
        self._groups = 1  # how many this peer has proved fast enough to reach
        self._planned: Draw | None = None

    def sample(self, draw: Draw, number: int) -> tuple[T, int]:
        """A shard, and random bits that pick the sample within it."""
        if not self._extent.items:
            raise private_data_needed()
        bits = draw.number("sample", draw.slot, number)
        if len(self._shards) <= SMALL_CORPUS_SHARDS:
            group, shard = 0, self._shard_at(draw.number("shard", draw.slot, number))
        else:
            group = number // self._group_samples % MAX_GROUPS
            lane = group * LANES_PER_GROUP + draw.number("lane", draw.slot, number) % LANES_PER_GROUP
            shard = self._in_lane(draw, lane, draw.slot)
        if draw.is_audit:
            return self._open.exactly(shard), bits
        if draw != self._planned or group >= self._groups:
            self._groups = max(self._groups, group + 1)
            self._plan(draw)
        return self._open.or_another(shard, self._shards, bits), bits

    @property
    def substitutions(self) -> int:
        return self._open.substitutions

    def _shard_at(self, bits: int) -> bytes:
        return self._shards[bits % self._extent.items // self._extent.per_shard]

    def _in_lane(self, draw: Draw, lane: int, slot: int) -> bytes:
        stagger = lane % LANES_PER_GROUP * self._lane_slots // LANES_PER_GROUP  # one download at a time
        return self._shard_at(draw.number("turn", lane, (slot + stagger) // self._lane_slots))

    def _plan(self, draw: Draw) -> None:
        self._planned = draw
        wanted = dict.fromkeys(self._shards[:SMALL_CORPUS_SHARDS])
        if len(self._shards) > SMALL_CORPUS_SHARDS:
            lanes = range(self._groups * LANES_PER_GROUP)
            soon = draw.slot + max(1, self._lane_slots // 4)
            wanted = dict.fromkeys(
                self._in_lane(draw, lane, slot) for slot in (draw.slot, soon) for lane in lanes
            )
        self._open.keep(wanted)
