"""Strict msgpack: every value has a declared type, and every value has exactly one encoding.

A struct is the list of its fields. To add one, append `name: Annotated[type, Release(0, 3)] = default`.
It is written only when it, or one after it, differs from its default, so older values keep their bytes.
"""

import hashlib
from contextlib import suppress
from functools import cache, cached_property
from typing import Annotated, Any, Self, TypeVar

import msgpack
import msgspec

from .errors import FormatError, VersionError
from .limits import MAX_RECORD_BYTES
from .release import FIRST_RELEASE, Release

Hash = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

T = TypeVar("T")


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


@cache
def _added_fields(kind: type["Struct"]) -> list[tuple[str, object, Release]]:
    """The name, default and release of each."""
    return [
        (field.name, field.default, mark)
        for field in msgspec.structs.fields(kind)
        for mark in getattr(field.type, "__metadata__", ())
        if isinstance(mark, Release)
    ]


def _as_list(struct: "Struct") -> list[object]:
    values = [
        msgspec.to_builtins(value, builtin_types=(bytes,), order="sorted") if type(value) is dict else value
        for value in msgspec.structs.astuple(struct)
    ]
    for _, default, _ in reversed(_added_fields(type(struct))):
        if values[-1] != default:
            break
        values.pop()
    return [tag, *values] if (tag := struct.__struct_config__.tag) else values


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_as_list)
    return packed


def release_of(value: object) -> Release:
    """The oldest that can read it."""
    if isinstance(value, Struct):
        return max(value.own_release(), release_of(msgspec.structs.astuple(value)))
    return max(map(release_of, value)) if value and isinstance(value, tuple) else FIRST_RELEASE


@cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)


def _unpacker(data: bytes) -> Any:
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1, max_array_len=2, max_map_len=0, max_ext_len=0)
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


def value_at(data: bytes, index: int) -> object:
    """A small item of a list, or None: enough to tell a version, whatever the rest holds."""
    unpacker = _unpacker(data)
    with suppress(ValueError, msgpack.UnpackException):
        if index < unpacker.read_array_header():
            for _ in range(index):
                unpacker.skip()
            return _unpacker(data[unpacker.tell() :][:128]).unpack()
    return None


def decode_map(wire: dict[str, Any], kind: type[T], what: str, newest: int) -> T:
    """One of a manifest's maps, which has a version of its own."""
    if not isinstance(wire, dict):
        raise FormatError(f"{what} is not a map")
    fields = dict(wire)
    version = fields.pop("version", None)
    if type(version) is not int or not 1 <= version <= newest:
        raise VersionError(what, version, newest)
    try:
        return msgspec.convert(fields, kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise FormatError(f"{what} is not valid: {error!s:.200}") from None


class Struct(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    def own_release(self) -> Release:
        """The oldest that knows the fields in use. Override it when a `Literal` gains a value."""
        added = _added_fields(type(self))
        used = (release for name, default, release in added if getattr(self, name) != default)
        return max(used, default=FIRST_RELEASE)

    def as_of(self, release: Release) -> Self:
        """With the fields that were added after that release at their defaults."""
        later = {name: default for name, default, since in _added_fields(type(self)) if since > release}
        return msgspec.structs.replace(self, **later) if later else self


class Record(Struct, frozen=True, dict=True):
    """A stored or relayed value, tagged `name/version`. Its id is the hash of its one encoding."""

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
            name, _, version = str(cls.__struct_config__.tag).partition("/")
            found_name, _, found = str(value_at(data, 0)).partition("/")
            if found_name == name and found != version:
                raise VersionError(f"the {name}", found, int(version)) from None
            raise
        return record
