"""Deals the samples out, so that none repeats before the rest are seen. A pure function of the chain.

Each author holds a lease on enough samples for its next few updates, and each update says which it used.
The round that includes the update takes those off the lease, and tops it up. A peer with no lease yet, or
none left, trains on the samples that the epoch would deal last.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, repeat
from typing import NamedTuple

from ..protocol.data import DataSource, Deal, Lease, Part, Span
from ..protocol.limits import MAX_LEASES, MAX_SPANS, MAX_SPANS_PER_UPDATE
from ..protocol.manifest import Manifest
from ..protocol.records import Update
from ..protocol.standing import Standing
from .chain import Block
from .changes import in_force, sources_in

LANES = 4  # packs that are read by turns
BATCHES_AHEAD = 4  # so that a rival for the newest seal changes no sample that is in use
MOST_BATCHES_AHEAD = 64
TAIL_SHARE, LEAST_TAIL = 0.045, 64
# Steps by these irrational shares of the range spread a batch's samples, and a peer's batches, most evenly.
_RANGE, _SAMPLE_STEP, _SLOT_STEP = 1 << 64, 0x9E3779B97F4A7C15, 0x6A09E667F3BCC909


def _shares(sources: Sequence[DataSource]) -> list[float]:
    total = math.fsum(source.weight for source in sources)
    return [source.weight / total if total else 1 / len(sources) for source in sources]


class Hand:
    """The samples of one update, by their number."""

    def __init__(
        self, sources: Sequence[DataSource], spans: Iterable[Span], tails: Sequence[Span], phase: int
    ) -> None:
        self.sources, self.spans, self.tails, self._phase = sources, tuple(spans), tails, phase
        self._bounds = [int(_RANGE * share) for share in accumulate(_shares(sources))][:-1]
        self._picks: list[tuple[int, int]] = []  # a source, and how many of its samples came before
        self._counts = [0] * len(sources)

    @classmethod
    def random(cls, sources: Sequence[DataSource], phase: int) -> "Hand":
        """For training with no log."""
        parts = (source.parts[0] for source in sources)
        return cls(sources, (), [Span(at, one.number, 0, one.samples) for at, one in enumerate(parts)], phase)

    def _pick(self, number: int) -> tuple[int, int]:
        while len(self._picks) <= number:
            source = bisect(self._bounds, (self._phase + len(self._picks) * _SAMPLE_STEP) % _RANGE)
            self._picks.append((source, self._counts[source]))
            self._counts[source] += 1
        return self._picks[number]

    def part_of(self, span: Span) -> Part:
        return next(part for part in self.sources[span.source].parts if part.number == span.part)

    def place(self, number: int, bits: int) -> tuple[Span, int]:
        """A span, and a position in it. The draw's random `bits` say where to start in the tail."""
        source, skipped = self._pick(number)
        for span in self.spans:
            if span.source == source:
                if skipped < span.count:
                    return span, span.start + skipped
                skipped -= span.count
        tail = self.tails[source]
        return tail, tail.start + (bits + skipped) % tail.count

    def used(self, samples: int) -> tuple[Span, ...]:
        """What its first samples take from the lease."""
        left, used = [0] * len(self.sources), []
        for number in range(samples):
            left[self._pick(number)[0]] += 1
        for span in self.spans:
            if count := min(span.count, left[span.source]):
                left[span.source] -= count
                used.append(Span(span.source, span.part, span.start, count))
        return tuple(used)


def _without(spans: Sequence[Span], used: Iterable[Span]) -> tuple[list[Span], list[Span]]:
    """What is left, and which of `used` were leased. A source's earlier samples go too: they were skipped."""
    left, leased = list(spans), []
    for one in used:
        for at, span in enumerate(left):
            if (span.source, span.part) == (one.source, one.part) and span.start <= one.start < span.end:
                end = min(one.end, span.end)
                leased.append(Span(one.source, one.part, one.start, end - one.start))
                rest = [Span(span.source, span.part, end, span.end - end)] if end < span.end else []
                left[: at + 1] = [*(old for old in left[:at] if old.source != one.source), *rest]
                break
    return left, leased


class Dealer:
    """A deal, open for reading and for one round's changes."""

    def __init__(self, deal: Deal, sources: Sequence[DataSource]) -> None:
        self._sources, self._shares = sources, _shares(sources)
        self._parts = {(at, part.number): part for at, one in enumerate(sources) for part in one.parts}
        self._dealt = {(at, part): count for at, part, count in deal.dealt if (at, part) in self._parts}
        self._trained = [*deal.trained, *[0] * len(sources)][: len(sources)]
        self._leases = {lease.author: lease for lease in deal.leases}
        self._returned = self._live(deal.returned)
        self._room = MAX_SPANS - sum(len(lease.spans) for lease in deal.leases)

    def _live(self, spans: Iterable[Span]) -> list[Span]:
        return [span for span in spans if (span.source, span.part) in self._parts]

    def _lease_of(self, author: bytes) -> list[Span]:
        return self._live(lease.spans) if (lease := self._leases.get(author)) else []

    def _next_part(self, source: int) -> tuple[Part, int]:
        """The oldest of those that have had the fewest epochs, and how much of it has been dealt."""
        parts = ((part, self._dealt.get((source, part.number), 0)) for part in self._sources[source].parts)
        return min(parts, key=lambda pair: pair[1] // pair[0].samples)

    def _tail(self, source: int) -> Span:
        part, dealt = self._next_part(source)
        count = max(int(TAIL_SHARE * part.samples), min(LEAST_TAIL, part.samples))
        return Span(source, part.number, (dealt // part.samples + 1) * part.samples - count, count)

    def _hand(self, author: bytes, slot: int, spans: Sequence[Span]) -> Hand:
        tails = list(map(self._tail, range(len(self._sources))))
        phase = int.from_bytes(author[:8]) + slot * _SLOT_STEP
        return Hand(self._sources, spans[:MAX_SPANS_PER_UPDATE], tails, phase)

    def hand_for(self, author: bytes, slot: int, used: Iterable[Span]) -> Hand:
        """`used` is what the author has trained on lately, which the chain may not know yet."""
        return self._hand(author, slot, _without(self._lease_of(author), used)[0])

    def hand_of(self, update: Update) -> Hand:
        """For an auditor. It leaves out the samples that were not the author's to use."""
        return self._hand(
            update.author, update.slot, _without(self._lease_of(update.author), update.spans)[1]
        )

    def undealt(self, source: int) -> int:
        """How many samples have yet to be dealt for the first time."""
        parts = self._sources[source].parts
        return sum(max(0, part.samples - self._dealt.get((source, part.number), 0)) for part in parts)

    def take(self, update: Update, round_: int, token_cap: int) -> None:
        spans, leased = _without(self._lease_of(update.author), update.spans)
        for span in leased:
            self._trained[span.source] = min(self._trained[span.source] + span.count, 2**62)
        if old := self._leases.get(update.author):
            self._room += len(old.spans)
        elif len(self._leases) == MAX_LEASES:
            return
        for source, share in enumerate(self._shares):
            part = self._sources[source].parts[-1]
            # The count is the author's own word, and must not let it skip the swarm through the data.
            samples = min(update.samples, 2 * min(update.tokens, token_cap) * part.samples // part.tokens + 8)
            self._top_up(spans, source, math.ceil(samples * share))
        self._room -= len(spans)
        self._leases[update.author] = Lease(update.author, round_, tuple(spans))

    def _top_up(self, spans: list[Span], source: int, batch: int) -> None:
        own = [span.count for span in spans if span.source == source]
        lacking = BATCHES_AHEAD * batch - sum(own)
        for _ in range(MAX_SPANS_PER_UPDATE // len(self._sources) - len(own)):
            if lacking <= 0 or len(spans) >= self._room:
                return
            spans.append(self._next_span(source, lacking, MOST_BATCHES_AHEAD * batch))
            lacking -= spans[-1].count

    def _next_span(self, source: int, count: int, most: int) -> Span:
        for at, span in enumerate(self._returned):
            if span.source == source:
                count = min(span.count, max(count, most * (self._parts[source, span.part].pack > 1)))
                rest = [Span(source, span.part, span.start + count, span.count - count)]
                self._returned[at : at + 1] = rest if count < span.count else []
                return Span(source, span.part, span.start, count)
        part, start = self._next_part(source)
        within = start % part.samples
        if part.pack > 1:  # whole packs, so that no other peer has to fetch their shards
            count = min(count + -(within + count) % (LANES * part.pack), most)
        count = min(count, part.samples - within)
        self._dealt[source, part.number] = start + count
        return Span(source, part.number, start, count)

    def close(self, absent_since: int) -> Deal:
        """Takes back the leases of authors that have had no update since that round."""
        leases = list(self._leases.values())
        left = self._live(span for lease in leases if lease.round < absent_since for span in lease.spans)
        return Deal(
            tuple((*part, count) for part, count in sorted(self._dealt.items())),
            tuple(self._trained),
            tuple(lease for lease in leases if lease.round >= absent_since),
            (*self._returned, *left)[:MAX_LEASES],
        )


def dealer_of(deal: Deal, standing: Standing, manifest: Manifest) -> Dealer | None:
    """None in a run that deals no samples."""
    return Dealer(deal, sources_in(standing, manifest)) if manifest.sources else None


def dealt(deal: Deal, block: Block, manifest: Manifest) -> Deal:
    """After that block's round."""
    if not (block.updates and (dealer := dealer_of(deal, block.standing, manifest))):
        return deal
    rules = in_force(block.standing, manifest.rules)
    for update in sorted(block.updates, key=lambda update: update.slot):
        if update.stage <= 1:  # later stages draw no samples
            dealer.take(update, block.round, rules.token_cap)
    return dealer.close(block.round - 2 * rules.staleness)


class SourceUse(NamedTuple):
    name: str
    weight: float  # as a share of all the weights
    share: float  # of the dealt samples that have been trained on
    tokens: int  # in the source, as far as it has been read
    epochs: float | None  # unknown until a stream has been read to its end


def source_uses(deal: Deal, sources: Sequence[DataSource]) -> list[SourceUse]:
    return [
        SourceUse(
            one.name,
            weight,
            trained / max(sum(deal.trained), 1),
            one.samples * one.parts[0].tokens // one.parts[0].samples,
            trained / one.samples if one.is_whole else None,
        )
        for one, weight, trained in zip(
            sources, _shares(sources), chain(deal.trained, repeat(0)), strict=False
        )
    ]


def epochs_of(deal: Deal, sources: Sequence[DataSource]) -> float | None:
    """The samples trained on, over all that there are."""
    is_known = sources and all(source.is_whole for source in sources)
    return sum(deal.trained) / sum(source.samples for source in sources) if is_known else None
