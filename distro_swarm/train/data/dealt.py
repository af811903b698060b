"""From the positions that the log deals to a peer, to the samples that they stand for.

Each epoch has an order of its own. A part's samples are cut into packs of neighbours, the packs are shuffled
and read four at a time, and each pack is shuffled too. So a peer needs few shards for many samples.
"""

import hashlib
from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import Generic, NamedTuple, TypeVar

from ...ledger.deal import LANES, Hand
from ...protocol.data import Catalog, Part, Span
from ...protocol.errors import FormatError
from .open_shards import OpenShards
from .sampling import Corpus, Draw, Sampler
from .shards import Items

MOST_OPEN = 64  # shards of one source

T = TypeVar("T")


class Place(NamedTuple):
    """A sample in a shard."""

    number: int
    shift: int  # random bits that move a window of text, so that each epoch cuts it elsewhere; 0 in the first


def shuffled(index: int, count: int, key: bytes) -> int:
    """A permutation of `range(count)`: a Feistel network, repeated until its result is in range."""
    bits = -(-max(count - 1, 1).bit_length() // 2)
    mask = (1 << bits) - 1
    while count > 1:
        left, right = index >> bits, index & mask
        for turn in range(4):
            mixed = hashlib.blake2s(key + bytes([turn]) + right.to_bytes(4), digest_size=4).digest()
            left, right = right, left ^ (int.from_bytes(mixed) & mask)
        if (index := left << bits | right) < count:
            break
    return index


def _key(run: bytes, span: Span, epoch: int) -> bytes:
    return run + f"{span.source} {span.part} {epoch}".encode()


def sample_at(position: int, part: Part, key: bytes) -> int:
    """Which of a part's samples an epoch deals in that place."""
    packs, size = part.samples // part.pack, part.pack
    if position >= packs * size:
        return packs * size + shuffled(position - packs * size, part.samples - packs * size, key)
    group, within = divmod(position, LANES * size)
    turn, lane = divmod(within, min(LANES, packs - group * LANES))
    pack = shuffled(group * LANES + lane, packs, key)
    return pack * size + shuffled(turn, size, key + pack.to_bytes(8))


class _Listing(NamedTuple):
    shards: list[bytes]
    starts: list[int]  # each one's first sample


class DealtSampler(Generic[T]):
    def __init__(self, corpus: Corpus, open_shard: Callable[[Items], T]) -> None:
        self._blobs, self._sources = corpus.blobs, corpus.sources
        self._shards = OpenShards(corpus.blobs, open_shard)
        self._listings: dict[bytes, _Listing] = {}
        self._draw: Draw | None = None
        self._random: tuple[Draw, Hand] | None = None
        self._wanted: dict[bytes, None] = {}

    def sample(self, draw: Draw, number: int) -> tuple[T, Place]:
        hand = draw.hand or self._random_hand(draw)
        span, position = hand.place(number, bits := draw.number("tail", draw.slot))
        listing = self._listing(part := hand.part_of(span))
        epoch, position = divmod(position, part.samples)
        sample = sample_at(position, part, key := _key(draw.run, span, epoch))
        shard = listing.shards[at := bisect(listing.starts, sample) - 1]
        shift = int.from_bytes(hashlib.blake2s(key, digest_size=4).digest()) if epoch else 0
        place = Place(sample - listing.starts[at], shift)
        if draw.is_audit:
            self._blobs.prefetch([*self._wanted, shard])
            return self._shards.exactly(shard), place
        if draw is not self._draw:
            self._plan(draw, hand)
        if shard not in self._wanted:
            self._wanted[shard] = None
            self._shards.keep(self._wanted)
        return self._shards.or_another(shard, listing.shards, bits + (number << 40)), place

    @property
    def substitutions(self) -> int:
        return self._shards.substitutions

    def _random_hand(self, draw: Draw) -> Hand:
        if not self._random or self._random[0] != draw:
            self._random = draw, Hand.random(self._sources, 2 * draw.number("sources", draw.slot))
        return self._random[1]

    def _listing(self, part: Part) -> _Listing:
        if part.catalog not in self._listings:
            self._blobs.prefetch([*self._wanted, part.catalog])
            shards = Catalog.decode(self._blobs.read(part.catalog)).shards
            *starts, samples = accumulate((shard.samples for shard in shards), initial=0)
            if samples != part.samples:
                raise FormatError("a catalog does not hold the samples that the run declares")
            self._listings[part.catalog] = _Listing([shard.blob for shard in shards], starts)
        return self._listings[part.catalog]

    def _plan(self, draw: Draw, hand: Hand) -> None:
        """Asks for the shards of the whole lease, so that each comes before it is needed."""
        live = {part.catalog for source in hand.sources for part in source.parts}
        self._draw, self._listings = draw, {key: one for key, one in self._listings.items() if key in live}
        wanted: dict[bytes, None] = {}
        for source, tail in enumerate(hand.tails):
            spans = [span for span in hand.spans if span.source == source]
            spans = spans or [tail] * (hand.part_of(tail).pack == 1 and hand.sources[source].weight > 0)
            shards = (
                shard for span in spans for shard in self._shards_of(draw.run, span, hand.part_of(span))
            )
            wanted |= dict.fromkeys(islice(shards, MOST_OPEN))
        self._wanted = wanted
        self._shards.keep(wanted)

    def _shards_of(self, run: bytes, span: Span, part: Part) -> Iterator[bytes]:
        listing, (epoch, start) = self._listing(part), divmod(span.start, part.samples)
        if part.pack == 1:
            yield from listing.shards
            return
        group, end = LANES * part.pack, start + span.count
        for first in range(start - start % group, end, group):
            for position in range(max(first, start), min(max(first, start) + LANES, end)):
                sample = sample_at(position, part, _key(run, span, epoch))
                sample -= sample % part.pack
                last = min(sample + part.pack, part.samples) - 1
                yield from listing.shards[bisect(listing.starts, sample) - 1 : bisect(listing.starts, last)]


def sampler_for(
    corpus: Corpus, open_shard: Callable[[Items], T], sample_items: int
) -> Sampler[T] | DealtSampler[T]:
    return DealtSampler(corpus, open_shard) if corpus.sources else Sampler(corpus, open_shard, sample_items)
