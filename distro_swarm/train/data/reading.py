"""A source's records, one at a time, in constant memory."""

import io
import logging
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UserError
from ...protocol.limits import MIB
from .decoding import BLOCK, READ_ERRORS, NotText, TextFile, decompressed
from .records import Document, Record, TokenIds, without_leading_blank_lines
from .sources import JSON_SUFFIXES, TABLE_SUFFIXES, TOKEN_SUFFIXES, Progress, Source, suffix_of
from .tables import csv_records, dataset_records, json_records, parquet_records

log = logging.getLogger(__name__)
T = TypeVar("T")

_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)
_LLM_C_MAGIC = {20240520: "uint16", 20240801: "uint32"}  # llm.c and modded-nanogpt, before a 1 KiB header


class _Watched(io.FileIO):
    """Reports each read, so that progress is in bytes on disk whatever the format."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(path)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._on_read(count)
        return count


def read_records(source: Source, progress: Progress, label: str = "Reading data") -> Iterator[Record]:
    """Use up a record's pieces before asking for the next record."""
    if source.dataset:
        for number, record in enumerate(dataset_records(source)):
            if number % 256 == 0:
                progress(f"{label} (rows)", number, None)
            yield record
        return
    sizes = {path: path.stat().st_size for path in source.files()}
    total, done, finished = sum(sizes.values()), 0, 0

    def on_read(count: int) -> None:
        nonlocal done
        done += count
        progress(label, min(done, total), total)

    skipped = []
    for path, size in sizes.items():
        try:
            raw: io.BufferedReader = io.BufferedReader(_Watched(path, on_read), BLOCK)
            with raw:
                yield from _file_records(raw, path, source)
        except READ_ERRORS as error:
            raise _unreadable(path, error) from None
        except NotText:
            if path in source.paths or suffix_of(path) in JSON_SUFFIXES | TABLE_SUFFIXES:
                raise UserError(
                    f"{path} is not text: it is a PDF, or holds NUL bytes.",
                    "Use text, JSON Lines, CSV, Parquet or token files; unpack an archive.",
                ) from None
            skipped.append(path)
        done = finished = finished + size
    progress(label, total, total)
    if skipped:
        log.warning("Skipped %d files that are not text, such as %r.", len(skipped), str(skipped[0]))


def _unreadable(path: Path, error: BaseException) -> UserError:
    reason = getattr(error, "strerror", None) or error
    return UserError(f"Cannot read {path}: {reason}.", "Check its permissions, or download it again.")


def _guarded(pieces: Iterator[T], path: Path) -> Iterator[T]:
    """Pieces are read by the record's user, outside `read_records`."""
    try:
        yield from pieces
    except READ_ERRORS as error:
        raise _unreadable(path, error) from None


def _file_records(raw: io.BufferedReader, path: Path, source: Source) -> Iterator[Record]:
    suffix = suffix_of(path)
    if suffix == ".parquet":
        yield from parquet_records(raw, path, source.column)
    elif suffix in TOKEN_SUFFIXES:
        yield TokenIds(
            str(path), _guarded(_token_pieces(decompressed(raw, path), path, source.token_type), path)
        )
    else:
        file = TextFile(raw, path, source.encoding)
        if suffix in JSON_SUFFIXES:
            yield from json_records(file, source.column)
        elif suffix in TABLE_SUFFIXES:
            yield from csv_records(file, source.column)
        else:
            yield Document(str(path), _guarded(_text_pieces(file), path))


def _text_pieces(file: TextFile) -> Iterator[str]:
    """Cut between words, where a tokenizer would cut too, and without the blank lines at either end."""
    rest, started = "", False
    for block in file.blocks():
        rest += block
        if not started:
            rest = without_leading_blank_lines(rest)
        if len(rest) > BLOCK:
            match = _LAST_WORD_END.match(rest, len(rest) - 4096)
            cut = match.end() if match else len(rest.rstrip()) or max(0, len(rest) - BLOCK)
            yield rest[:cut]
            rest, started = rest[cut:], True
    if rest := rest.rstrip():
        yield rest


def _token_pieces(stream: io.BufferedReader, path: Path, declared: str | None) -> Iterator[NDArray[Any]]:
    head, promised = stream.peek(8), 0
    if head.startswith(b"\x93NUMPY"):
        try:
            version = np.lib.format.read_magic(stream)
            read_header = (
                np.lib.format.read_array_header_1_0
                if version[0] == 1
                else np.lib.format.read_array_header_2_0
            )
            shape, by_column, dtype = read_header(stream)
        except ValueError as error:
            raise UserError(f"{path} is not a valid NumPy file: {error!s:.100}.", "Write it again.") from None
        if dtype.kind not in "iu" or (by_column and len(shape) > 1):
            raise UserError(f"{path} does not hold rows of token ids.", "Save a C-ordered array of integers.")
        promised = math.prod(shape)
    elif kind := _LLM_C_MAGIC.get(int.from_bytes(head[:4], "little")):
        promised = int.from_bytes(stream.read(1024)[8:12], "little")
        dtype = np.dtype(kind)
    elif declared:
        dtype = np.dtype(declared)
    else:
        raise UserError(
            f"{path} does not say how wide its token ids are.",
            'Add token_type = "uint16" or "uint32" under [data].',
        )
    while data := stream.read(MIB):
        if len(data) % dtype.itemsize:
            raise UserError(f"{path} ends in the middle of a {dtype} token.", "Check [data] token_type.")
        promised -= len(data) // dtype.itemsize
        yield np.frombuffer(data, dtype)
    if promised > 0:
        raise UserError(f"{path} is cut short by {promised:,} tokens.", "Download or write it again.")
