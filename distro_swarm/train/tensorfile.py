"""Safetensors as a stream, so that saving or loading a model never needs a second copy of it.

The safetensors library works only on whole files or buffers, and does not promise identical bytes.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from ..protocol.errors import FormatError
from ..protocol.limits import MIB

MAX_HEADER_BYTES = 16 * MIB
_STRIP = 1 << 20  # elements moved at a time
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


Types = torch.dtype | Mapping[str, torch.dtype] | None  # to store them in: one for all, or some by name


def _types(tensors: Mapping[str, Tensor], dtype: Types) -> dict[str, torch.dtype]:
    chosen = dict.fromkeys(tensors, dtype) if isinstance(dtype, torch.dtype) else dtype or {}
    return {name: chosen.get(name, tensor.dtype) for name, tensor in tensors.items()}


def encode_tensors(tensors: Mapping[str, Tensor], dtype: Types = None, *, unit: int = 1) -> Iterator[bytes]:
    """A safetensors file in pieces, whose size is a multiple of `unit`. Equal tensors give equal bytes."""
    names, types = stored_order(tensors, dtype), _types(tensors, dtype)
    yield encode_header(((name, types[name], tensors[name].shape) for name in names), unit)
    for name in names:
        yield from encode_values(tensors[name], types[name])


def stored_order(tensors: Mapping[str, Tensor], dtype: Types) -> list[str]:
    """Widest first keeps every tensor aligned."""
    types = _types(tensors, dtype)
    return sorted(tensors, key=lambda name: (-types[name].itemsize, name))


def encode_header(tensors: Iterable[tuple[str, torch.dtype, Sequence[int]]], unit: int = 1) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape in tensors:
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    text += b" " * (-(8 + len(text) + offset) % unit)
    return len(text).to_bytes(8, "little") + text


def encode_values(tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[bytes]:
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), _STRIP):
        strip = flat[start : start + _STRIP].to("cpu", dtype or flat.dtype)
        yield strip.view(torch.uint8).numpy().tobytes()


class _Reader:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._rest = memoryview(b"")

    def take(self, size: int) -> bytearray:
        taken = bytearray()
        while len(taken) < size:
            if self.at_end():
                raise FormatError("the tensor file is cut short")
            wanted = size - len(taken)
            taken += self._rest[:wanted]
            self._rest = self._rest[wanted:]
        return taken

    def at_end(self) -> bool:
        while not self._rest:
            if (piece := next(self._pieces, None)) is None:
                return True
            self._rest = memoryview(piece)
        return False


def _entries(reader: _Reader) -> list[tuple[str, _Entry]]:
    size = int.from_bytes(reader.take(8), "little")
    if size > MAX_HEADER_BYTES:
        raise FormatError("the tensor file's header is too large")
    try:
        header = msgspec.json.decode(reader.take(size), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the tensor file's header is not valid: {error!s:.200}") from None
    return sorted(entries.items(), key=lambda item: item[1].data_offsets)


def open_weights(pieces: Iterable[bytes]) -> tuple[dict[str, tuple[int, ...]], Callable[[int], Tensor]]:
    """A checkpoint's shapes, and a function that reads so many of its next values. Raises `FormatError`."""
    reader = _Reader(pieces)
    entries = _entries(reader)
    shapes = {name: entry.shape for name, entry in sorted(entries, key=lambda item: item[0])}
    stored = [(name, entry.dtype) for name, entry in entries if math.prod(entry.shape)]
    if stored != [(name, "F32") for name, shape in shapes.items() if math.prod(shape)]:
        raise FormatError("the weights are not fp32 tensors in the order of their names")
    if not all(0 <= side < 2**48 for shape in shapes.values() for side in shape):
        raise FormatError("a tensor's shape is not valid")
    return shapes, lambda count: torch.frombuffer(reader.take(4 * count), dtype=torch.float32)


def read_tensors(
    pieces: Iterable[bytes], size: int, zeros: Callable[[Sequence[int], torch.dtype], Tensor] | None = None
) -> dict[str, Tensor]:
    """Whatever a safetensors stream of `size` bytes holds. Raises `FormatError`."""
    reader, tensors = _Reader(pieces), {}
    entries = _entries(reader)
    for name, entry in entries:
        size -= math.prod(entry.shape) * DTYPES[entry.dtype].itemsize if entry.dtype in DTYPES else size + 1
        if size < 0 or not all(0 <= side < 2**48 for side in entry.shape):
            raise FormatError(f"{name!r:.200} does not fit the tensor file")
        dtype = DTYPES[entry.dtype]
        tensors[name] = zeros(entry.shape, dtype) if zeros else torch.empty(entry.shape, dtype=dtype)
    _fill(reader, entries, tensors)
    return tensors


def decode_tensors(pieces: Iterable[bytes], into: Mapping[str, Tensor]) -> None:
    """Fills `into` from a safetensors stream that must hold exactly those names and shapes.

    Nothing is written unless the header fits. Raises `FormatError`.
    """
    reader = _Reader(pieces)
    _fill(reader, _entries(reader), into)


@torch.no_grad()
def _fill(reader: _Reader, entries: list[tuple[str, _Entry]], into: Mapping[str, Tensor]) -> None:
    for name in sorted({name for name, _ in entries} ^ set(into)):
        raise FormatError(f"the {'file' if name in into else 'model'} has no tensor {name!r:.200}")
    offset = 0
    for name, entry in entries:
        if entry.shape != tuple(into[name].shape):
            raise FormatError(
                f"{name} has shape {entry.shape!s:.60} in the file and {tuple(into[name].shape)} in the model"
            )
        if entry.dtype not in DTYPES:
            raise FormatError(f"{name} has the unknown type {entry.dtype!r:.20}")
        end = offset + math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
        if entry.data_offsets != (offset, end):
            raise FormatError(f"{name} is misplaced in the tensor file")
        offset = end
    for name, entry in entries:
        dtype, target = DTYPES[entry.dtype], into[name]
        filled = target.contiguous()
        flat = filled.view(-1)
        for start in range(0, len(flat), _STRIP):
            strip = flat[start : start + _STRIP]
            strip.copy_(torch.frombuffer(reader.take(len(strip) * dtype.itemsize), dtype=dtype))
        if filled is not target:
            target.copy_(filled)
    if not reader.at_end():
        raise FormatError("the tensor file has bytes left over")
