"""Strict msgpack: every value has a declared type, and every value has exactly one encoding."""

import hashlib
from functools import cache, cached_property
from typing import Annotated, Any, Self

import msgpack
import msgspec

from .errors import FormatError, VersionError
from .limits import MAX_RECORD_BYTES, RECORD_VERSION

Hash = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,), order="deterministic"))
    return packed


@cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)


def _unpacker(data: bytes) -> Any:
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1, max_array_len=0, max_map_len=0, max_ext_len=0)
    unpacker.feed(data)
    return unpacker


def decode_strictly(data: bytes, kind: Any) -> Any:
    """Untrusted bytes as a `kind`. Spare fields and second spellings are refused.

    A first pass allocates nothing, and refuses lengths that the bytes do not bear out. The second stops
    at the first value that is not of its declared type, or is over its declared limit.
    """
    try:
        _unpacker(data).skip()
        value = _decoder(kind).decode(data)
        canonical = pack(value) == data
    except (
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
        msgpack.UnpackException,
        msgspec.MsgspecError,
    ) as error:
        raise FormatError(f"{error!s:.200}" or "not valid msgpack") from None
    if not canonical:
        raise FormatError("not in canonical form")
    return value


def leading_values(data: bytes, count: int) -> list[object]:
    """The first few of a list, if they are plain: enough to tell its version, whatever follows."""
    unpacker = _unpacker(data[:256])
    try:
        return [unpacker.unpack() for _ in range(min(count, unpacker.read_array_header()))]
    except (ValueError, msgpack.UnpackException):
        return []


class Struct(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A value that is encoded as the list of its fields."""


class Record(Struct, frozen=True, dict=True):
    """A stored or relayed value, named by the hash of its encoding: `[tag, field, ...]`.

    A subclass's tag is `record_tag(name)`, which holds the format version.
    """

    def encode(self) -> bytes:
        return pack(self)

    @cached_property
    def id(self) -> bytes:
        return digest(self.encode())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) > MAX_RECORD_BYTES:
            raise FormatError(f"a record of {len(data)} bytes is over the limit of {MAX_RECORD_BYTES}")
        try:
            record: Self = decode_strictly(data, cls)
        except FormatError:
            name = str(cls.__struct_config__.tag).partition("/")[0]
            for tag in leading_values(data, 1):
                found_name, _, version = str(tag).partition("/")
                if found_name == name and version != str(RECORD_VERSION):
                    raise VersionError(f"the {name}", version, RECORD_VERSION) from None
            raise
        return record


def record_tag(name: str) -> str:
    return f"{name}/{RECORD_VERSION}"
