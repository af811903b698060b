"""Makes a run's data sources: whole, or as a stream that its host prepares a part at a time."""

import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..protocol.data import Catalog, DataSource, Part, Shard, Slice
from ..protocol.errors import UserError
from ..store.blobs import BlobStore
from .data.reading import TOKEN_HEADER_BYTES, token_header
from .data.sampling import SMALL_CORPUS_SHARDS
from .data.shards import HELD_OUT_EVERY, Items, decode_shard, encode_shard, write_shards
from .data.sources import Progress, Source, is_saved_dataset, no_progress
from .data.tables import dataset_files
from .data.tokens import check_ids
from .data.web import read_range
from .tasks.objective import Encoder

PACKS = (
    4_096  # in a whole source, so that the leases which are open at an epoch's end are a small share of it
)
LIVE_PARTS = 3  # of a stream: the one being dealt, the one before, whose leases are running out, and the next


class Plan(msgspec.Struct, frozen=True):
    """How a host reads one source. It is kept in the host's home, and goes to no other node."""

    name: str
    weight: float
    source: Source
    held_out: Source | None = None
    part_tokens: int | None = None  # of a stream
    urls: tuple[str, ...] = ()


class PartWriter:
    def __init__(self, encoder: Encoder, blobs: BlobStore) -> None:
        self._encoder, self._blobs = encoder, blobs
        self._shards: list[Shard] = []
        self._files: dict[str, int] = {}
        self.tokens = self._size = 0

    def put(self, encoded: bytes, url: str = "", offset: int = 0) -> bytes:
        items, blob = decode_shard([encoded]), b""
        samples, tokens = self._encoder.count(items)
        if samples:
            file = self._files.setdefault(url, len(self._files)) if url else 0
            place = (
                Slice(file, offset, len(items), "uint16" if items.itemsize == 2 else "uint32")
                if url
                else None
            )
            self._shards.append(Shard(blob := self._blobs.put(encoded), samples, place))
            self.tokens, self._size = self.tokens + tokens, self._size + len(encoded)
        return blob

    def close(self, number: int, *, is_streamed: bool = False) -> Part | None:
        if not self._shards:
            return None
        samples, first = sum(shard.samples for shard in self._shards), self._shards[0].samples
        pack = first if is_streamed else max(2, min(first, samples // PACKS))
        catalog = self._blobs.put(Catalog(tuple(self._shards), tuple(self._files)).encode())
        is_small = len(self._shards) <= SMALL_CORPUS_SHARDS
        return Part(number, catalog, samples, self.tokens, self._size, 1 if is_small else pack)


class _Piece(NamedTuple):
    items: Items
    after: tuple[int, int]  # where the next one is: a file's number, and a place in that file
    url: str = ""
    offset: int = 0


def _files(source: Source) -> list[Source]:
    if source.dataset and not is_saved_dataset(Path(source.dataset)):
        return [replace(source, file=number) for number in range(dataset_files(source))]
    source = replace(source, dataset=None, paths=(Path(source.dataset),)) if source.dataset else source
    return [replace(source, paths=(path,)) for path in source.files()]


def _local_pieces(plan: Plan, encoder: Encoder, first: int, skipped: int) -> Iterator[_Piece]:
    for number, file in islice(enumerate(_files(plan.source)), first, None):
        for place, (_, items) in enumerate(encoder.pieces(file, no_progress), 1):
            if number > first or place > skipped:
                yield _Piece(items, (number, place))


def _web_pieces(plan: Plan, encoder: Encoder, first: int, skipped: int) -> Iterator[_Piece]:
    assert plan.part_tokens
    if encoder.tokenizer is None:
        raise UserError("A url names files of token ids, and this run trains on pictures.", "Use a path.")
    tokens = max(encoder.fewest, min(encoder.per_shard, plan.part_tokens // HELD_OUT_EVERY))
    for number, url in islice(enumerate(plan.urls), first, None):
        head: Any = io.BufferedReader(io.BytesIO(read_range(url, 0, TOKEN_HEADER_BYTES)))
        dtype, _ = token_header(head, url, plan.source.token_type)
        if dtype not in (np.uint16, np.uint32):
            raise UserError(f"{url} holds {dtype} token ids.", "Use files of uint16 or uint32.")
        offset = max(head.tell(), skipped * (number == first))
        while data := read_range(url, offset, tokens * dtype.itemsize):
            if len(data) % dtype.itemsize:
                raise UserError(f"{url} ends in the middle of a {dtype} token.", "Check [data] token_type.")
            check_ids(items := np.frombuffer(data, dtype), encoder.vocabulary, url)
            yield _Piece(items, (number, offset + len(data)), url, offset)
            offset += len(data)


def first_web_piece(plan: Plan, encoder: Encoder, *_: object) -> Iterator[tuple[int, Items]]:
    return ((0, piece.items) for piece in islice(_web_pieces(plan, encoder, 0, 0), 1))


class _Stream:
    def __init__(self, plan: Plan, encoder: Encoder, place: tuple[int, int], progress: Progress) -> None:
        self._plan, self._encoder, self._progress, self.place = plan, encoder, progress, place
        self._pieces = (_web_pieces if plan.urls else _local_pieces)(plan, encoder, *place)
        self._next = next(self._pieces, None)

    @property
    def has_ended(self) -> bool:
        return self._next is None

    def take(self, wanted: int) -> Iterator[_Piece]:
        """Whole pieces, so that no conversation is cut."""
        taken = 0
        while taken < wanted and (piece := self._next):
            yield piece
            taken, self.place, self._next = taken + len(piece.items), piece.after, next(self._pieces, None)
            self._progress(f"Preparing {self._plan.name}", min(taken, wanted), wanted)

    def part(self, number: int, blobs: BlobStore) -> Part | None:
        writer, pieces = PartWriter(self._encoder, blobs), self.take(self._plan.part_tokens or 0)
        if self._plan.urls:
            for piece in pieces:
                writer.put(encode_shard(piece.items), piece.url, piece.offset)
        else:
            write_shards(
                ((0, one.items) for one in pieces), writer.put, self._encoder.per_shard, hold_out=False
            )
        return writer.close(number, is_streamed=True)


def make_source(plan: Plan, encoder: Encoder, blobs: BlobStore, progress: Progress) -> DataSource:
    """All of it, or a stream's first part."""
    held_out = None if plan.held_out is None else encoder.first_shard(plan.held_out)
    bookmark: tuple[int, ...] = ()
    if plan.part_tokens:
        stream = _Stream(plan, encoder, (0, 0), progress)
        if held_out is None:
            first = [
                one.items for one in stream.take(min(encoder.per_shard, plan.part_tokens // HELD_OUT_EVERY))
            ]
            held_out = np.concatenate(first)[: encoder.per_shard] if first else None
        start, part = stream.place, stream.part(0, blobs)
        is_small = stream.has_ended and (part is None or part.tokens < HELD_OUT_EVERY * encoder.per_shard)
        if is_small and not (plan.urls or plan.held_out):  # or most of it might be held out
            return make_source(msgspec.structs.replace(plan, part_tokens=None), encoder, blobs, progress)
        bookmark = () if stream.has_ended else (*stream.place, *start)
    else:
        writer = PartWriter(encoder, blobs)
        sharded = encoder.write(plan.source, writer.put, progress, hold_out=held_out is None)
        part, held_out = writer.close(0), sharded.held_out if held_out is None else held_out
    if part is None:
        remedy = "Name more data, or leave out stream." if plan.part_tokens else "Name more data."
        raise UserError(
            f"There is nothing to train on in {plan.urls[0] if plan.urls else plan.source}.", remedy
        )
    kept = None if held_out is None else blobs.put(encode_shard(held_out))
    return DataSource(plan.name, plan.weight, kept, (part,), part.samples, not bookmark, bookmark)


def with_next_part(
    source: DataSource, plan: Plan, encoder: Encoder, blobs: BlobStore, progress: Progress
) -> DataSource:
    """After a stream's last part comes its first again."""
    file, place, *start = source.bookmark
    stream = _Stream(plan, encoder, (file, place), progress)
    part = stream.part(source.parts[-1].number + 1, blobs)
    if part is None and [file, place] == start:
        raise UserError(f"The data {plan.name} is no longer where it was.", "Put its files back.")
    return msgspec.structs.replace(
        source,
        parts=(*source.parts, part)[-LIVE_PARTS:] if part else source.parts,
        samples=source.samples + (part.samples if part and not source.is_whole else 0),
        is_whole=source.is_whole or stream.has_ended,
        bookmark=(*(start if stream.has_ended else stream.place), *start),
    )
