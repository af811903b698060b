"""A blob is a list of chunks, each named by its hash. The blob's name is the hash of that list."""

from typing import Annotated

from msgspec import Meta

from .codec import Record
from .limits import CHUNK_BYTES, MAX_BLOB_BYTES


class BlobIndex(Record, frozen=True, tag="blob/1"):
    size: Annotated[int, Meta(ge=0, le=MAX_BLOB_BYTES)]
    hashes: bytes  # 32 for each chunk

    def __post_init__(self) -> None:
        if len(self.hashes) != 32 * -(-self.size // CHUNK_BYTES):
            raise ValueError("the chunk count does not fit the size")

    @property
    def chunks(self) -> list[bytes]:
        return [self.hashes[start : start + 32] for start in range(0, len(self.hashes), 32)]
