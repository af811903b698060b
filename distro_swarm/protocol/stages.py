"""A model that is cut into stages: ranges of layers that a peer can hold and train alone.

Stages count from 1, and 0 stands for the whole model. Each stage's weights are a safetensors file that fills
whole chunks, and the whole model's blob is those files in a row. So its holder can serve every stage.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated

from msgspec import Meta

from .blob import BlobIndex
from .codec import Hash, Struct
from .limits import CHUNK_BYTES, MAX_PAYLOAD_BYTES, MAX_STAGES

WHOLE = 0
LENGTH_BYTES = 4

StageNumber = Annotated[int, Meta(ge=0, le=MAX_STAGES)]


class Stage(Struct, frozen=True):
    first_layer: Annotated[int, Meta(ge=0, le=4_096)]
    weights: Hash  # blob, at round 0
    chunks: Annotated[int, Meta(ge=1, le=2**20)]
    parameters: Annotated[int, Meta(ge=1, le=2**40)]
    payload_bytes: Annotated[int, Meta(ge=1, le=MAX_PAYLOAD_BYTES)]


def stage_indexes(whole: BlobIndex, stages: Sequence[Stage]) -> list[BlobIndex]:
    chunks = iter(whole.chunks)
    own = [b"".join(islice(chunks, stage.chunks)) for stage in stages]
    return [BlobIndex(len(hashes) // 32 * CHUNK_BYTES, hashes) for hashes in own]


def stage_files(chunks: Iterator[bytes], stages: Sequence[Stage]) -> Iterator[Iterator[bytes]]:
    """A blob's chunks, for each of the stages that it holds. It is one file if there are none."""
    return (islice(chunks, stage.chunks) for stage in stages) if stages else iter([chunks])


def joined_payload(parts: Sequence[bytes]) -> bytes:
    """One part for each stage, which is empty where the author does not hold that stage."""
    return b"".join(len(part).to_bytes(LENGTH_BYTES, "little") + part for part in parts)


def payload_part(payload: bytes, stage: int) -> bytes:
    """Any bytes are accepted. A part that is cut short is then refused like any malformed payload."""
    start = end = 0
    for _ in range(stage):
        start = end + LENGTH_BYTES
        end = start + int.from_bytes(payload[end:start], "little")
    return payload[start:end]
