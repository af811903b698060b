"""Strict msgpack: every value has a declared type, and every value has exactly one encoding."""

import hashlib
from functools import cached_property
from typing import Annotated, Any, Self, TypeVar

import msgpack
import msgspec

from .errors import FormatError, VersionError
from .limits import MAX_LIST_LENGTH, MAX_MAP_LENGTH, MAX_RECORD_BYTES, RECORD_VERSION

Hash = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

T = TypeVar("T")


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,), order="deterministic"))
    return packed


def parse(data: bytes) -> Any:
    """Plain values from untrusted bytes. Lengths are checked before anything is allocated."""
    try:
        return msgpack.unpackb(
            data, max_array_len=min(MAX_LIST_LENGTH, len(data)), max_map_len=MAX_MAP_LENGTH, max_ext_len=0
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FormatError(f"not valid msgpack: {error or type(error).__name__}") from None


def conform(plain: Any, kind: type[T], data: bytes) -> T:
    """`plain`, parsed from `data`, as a `kind`. Spare fields and second spellings are refused."""
    try:
        value = msgspec.convert(plain, kind, builtin_types=(bytes,))
        canonical = pack(value) == data
    except (msgspec.ValidationError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{error!s:.200}") from None
    if not canonical:
        raise FormatError("not in canonical form")
    return value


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
        plain = parse(data)
        name = str(cls.__struct_config__.tag).partition("/")[0]
        if isinstance(plain, list) and plain and isinstance(plain[0], str):
            found_name, _, version = plain[0].partition("/")
            if found_name == name and version != str(RECORD_VERSION):
                raise VersionError(f"the {name}", version, RECORD_VERSION)
        return conform(plain, cls, data)


def record_tag(name: str) -> str:
    return f"{name}/{RECORD_VERSION}"
