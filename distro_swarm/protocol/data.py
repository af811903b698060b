"""A run's training data as the log sees it: sources, their parts, and who has been dealt which samples."""

from typing import Annotated, Literal

from msgspec import Meta

from .codec import Count, Hash, Key, Record, Struct
from .limits import MAX_LEASES, MAX_LIST_LENGTH, MAX_PARTS, MAX_SOURCES, MAX_SPANS, MAX_URL_CHARS

SOURCE_NAME = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,31}\Z"

SourceName = Annotated[str, Meta(pattern=SOURCE_NAME)]
Weight = Annotated[float, Meta(ge=0, le=1e9)]
Size = Annotated[int, Meta(ge=1, le=2**48)]
Index = Annotated[int, Meta(ge=0, lt=MAX_SOURCES)]
PartNumber = Annotated[int, Meta(ge=0, lt=2**32)]
Url = Annotated[str, Meta(pattern=r"\Ahttps?://[!-~]+\Z", max_length=MAX_URL_CHARS)]


class Slice(Struct, frozen=True):
    """Where a shard's tokens lie in a file on the web."""

    file: Count  # in the catalog's `files`
    offset: Count  # in bytes
    tokens: Annotated[int, Meta(ge=1, le=2**20)]
    token_type: Literal["uint16", "uint32"]


class Shard(Struct, frozen=True):
    blob: Hash
    samples: Annotated[int, Meta(ge=1, le=2**24)]
    slice: Slice | None = None


class Catalog(Record, frozen=True, tag="catalog/1"):
    """The shards of one part. It is stored and sent as a blob."""

    shards: Annotated[tuple[Shard, ...], Meta(min_length=1, max_length=MAX_LIST_LENGTH)]
    files: Annotated[tuple[Url, ...], Meta(max_length=MAX_LIST_LENGTH)] = ()


class Part(Struct, frozen=True):
    number: PartNumber  # within its source
    catalog: Hash
    samples: Size
    tokens: Size  # that the loss covers
    size: Size  # in bytes
    pack: Size  # so many neighbouring samples are dealt together, so that a peer needs few shards


class DataSource(Struct, frozen=True):
    name: SourceName
    weight: Weight
    held_out: Hash | None  # a shard
    parts: Annotated[tuple[Part, ...], Meta(min_length=1, max_length=MAX_PARTS)]  # a stream drops old ones
    samples: Size  # in the whole source, as far as it has been read
    is_whole: bool = True  # it has been read to its end
    bookmark: Annotated[tuple[Count, ...], Meta(max_length=4)] = ()  # of a stream: where its host reads on


Sources = Annotated[tuple[DataSource, ...], Meta(max_length=MAX_SOURCES)]


class Span(Struct, frozen=True):
    """Positions in the order in which a part is dealt. Those past its size belong to later epochs."""

    source: Index
    part: PartNumber
    start: Count
    count: Size

    @property
    def end(self) -> int:
        return self.start + self.count


Spans = Annotated[tuple[Span, ...], Meta(max_length=MAX_SPANS)]


class Lease(Struct, frozen=True):
    author: Key
    round: Count  # of its last update
    spans: Spans


class Deal(Struct, frozen=True):
    dealt: Annotated[
        tuple[tuple[Index, PartNumber, Count], ...], Meta(max_length=MAX_SOURCES * MAX_PARTS)
    ] = ()
    trained: Annotated[tuple[Count, ...], Meta(max_length=MAX_SOURCES)] = ()  # samples, by source
    leases: Annotated[tuple[Lease, ...], Meta(max_length=MAX_LEASES)] = ()
    returned: Spans = ()  # from authors that left; they are dealt first
