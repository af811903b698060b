"""A shard is a safetensors file with one array of items: token ids, or images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ...protocol.errors import FormatError, UserError, VersionError
from ...protocol.limits import MAX_LIST_LENGTH, MIB
from ..spec import Extent

SHARD_VERSION = 1
MAX_SHARD_BYTES = 8 * MIB
SHARD_TOKENS = 1 << 20
HELD_OUT_EVERY = 10

# Conversations are stored as uint32 token ids with these flags.
STARTS_CONVERSATION = np.uint32(1 << 31)
NOT_SCORED = np.uint32(1 << 30)
TOKEN_BITS = np.uint32((1 << 30) - 1)

Items = NDArray[Any]  # (tokens,) or (images, height, width, channels)


def encode_shard(items: Items) -> bytes:
    arrays = {"version": np.array([SHARD_VERSION], np.uint8), "items": np.ascontiguousarray(items)}
    return safetensors.numpy.save(arrays)


def read_limited(chunks: Iterable[bytes], limit: int, what: str) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise FormatError(f"{what} is over the limit of {limit // MIB} MiB")
    return bytes(data)


def decode_shard(chunks: Iterable[bytes]) -> Items:
    data = read_limited(chunks, MAX_SHARD_BYTES, "a shard")
    try:
        arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"a shard is not valid: {error!s:.200}") from None
    if "version" in arrays and arrays["version"].tolist() != [SHARD_VERSION]:
        raise VersionError("a shard", arrays["version"].ravel()[:1].tolist(), SHARD_VERSION)
    if set(arrays) != {"version", "items"} or arrays["items"].dtype.kind != "u" or not arrays["items"].size:
        raise FormatError("a shard holds no items")
    return arrays["items"]


@dataclass(frozen=True)
class Sharded:
    shards: tuple[bytes, ...]
    extent: Extent
    held_out: Items | None


class _Buffer:
    """Items as bytes: a list of many short arrays would cost far more than their content."""

    def __init__(self, like: Items) -> None:
        self._dtype, self._shape = like.dtype, like.shape[1:]
        self._item_bytes = like[:1].nbytes
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data) // self._item_bytes

    def add(self, items: Items) -> None:
        self._data += items.astype(self._dtype, copy=False).tobytes()

    def take(self, count: int, *, last: bool = False) -> Items:
        size = count * self._item_bytes
        part = slice(len(self._data) - size, None) if last else slice(size)
        items = np.frombuffer(self._data[part], self._dtype).reshape(-1, *self._shape)
        del self._data[part]
        return items


def write_shards(
    pieces: Iterable[tuple[int, Items]], put: Callable[[bytes], bytes], per_shard: int, *, hold_out: bool
) -> Sharded | None:
    """Stores (record number, items) pieces in constant memory. None if there are no items.

    Holds out every tenth record, up to one shard in all; if that gives too little, the tail too.
    """
    shards: list[bytes] = []
    pending = held = None
    for record, items in pieces:
        if not len(items):
            continue
        if pending is None or held is None:
            pending, held = _Buffer(items), _Buffer(items)
        if hold_out and record % HELD_OUT_EVERY == HELD_OUT_EVERY - 1:
            room = per_shard - len(held)
            held.add(items[:room])
            items = items[room:]
        pending.add(items)
        while len(pending) >= 2 * per_shard:  # one stays behind, in case the tail is needed
            shards.append(put(encode_shard(pending.take(per_shard))))
            if len(shards) > MAX_LIST_LENGTH - 2:
                raise UserError(
                    f"The data is over the limit of {MAX_LIST_LENGTH * per_shard:,} tokens or images.",
                    "Add stream = true under [data], and the host prepares it as the run advances.",
                )
    if pending is None or held is None:
        return None
    wanted = min(per_shard, (len(shards) * per_shard + len(pending) + len(held)) // HELD_OUT_EVERY)
    if len(held) > 5 * wanted:  # one record was most of the data
        pending.add(held.take(len(held) - wanted, last=True))
    elif hold_out and len(held) * 4 < wanted:
        held.add(pending.take(wanted - len(held), last=True))
    extent = Extent(len(shards) * per_shard + len(pending), per_shard)
    while len(pending):
        shards.append(put(encode_shard(pending.take(min(per_shard, len(pending))))))
    return Sharded(tuple(shards), extent, held.take(len(held)) if len(held) else None)
