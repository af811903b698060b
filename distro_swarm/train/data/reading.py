"""A source's records, one at a time, in constant memory."""

import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ...protocol.errors import UserError
from ...protocol.limits import MIB
from .decoding import BLOCK, READ_ERRORS, NotText, TextFile, decompressed
from .downloads import CUT_SHORT, check_download, unreadable
from .fields import without_leading_blank_lines
from .notes import count, note
from .records import EMPTY, Document, Record, TokenIds
from .sources import (
    ARROW_SUFFIXES,
    COMPRESSIONS,
    JSON_SUFFIXES,
    NOT_TEXT,
    PAST_LIMIT,
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    TOKEN_SUFFIXES,
    Progress,
    Source,
    is_saved_dataset,
    suffix_of,
)
from .tables import arrow_rows, csv_records, dataset_rows, json_rows, records_in

T = TypeVar("T")

TEXT_FILES = "files of text, JSON or CSV"
BARE_TOKEN_FILES = "token files with no header"
TOKEN_HEADER_BYTES = 4_096
_LABEL = "Reading data"
_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)
_LLM_C_MAGIC = {20240520: "uint16", 20240801: "uint32"}  # llm.c and modded-nanogpt, before a 1 KiB header


class _Watched(io.FileIO):
    """Reports each read, so that progress is in bytes on disk whatever the format."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(path)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self._on_read(size)
        return size


def read_records(source: Source, progress: Progress) -> Iterator[Record]:
    """Use up a record's pieces before asking for the next record."""
    for number, record in enumerate(_all_records(source, progress)):
        if number == source.limit:
            note(PAST_LIMIT, source)
            return
        yield record


def _all_records(source: Source, progress: Progress) -> Iterator[Record]:
    if source.dataset and is_saved_dataset(Path(source.dataset)):
        source = replace(source, dataset=None, paths=(Path(source.dataset),))
    if source.dataset:
        for number, record in enumerate(records_in(dataset_rows(source), source)):
            if number % 256 == 0:
                progress(f"{_LABEL} (rows)", number, None)
            yield record
        return
    sizes = {path: path.stat().st_size for path in source.files(note)}
    for path in sizes:  # before the hours that the first files may take
        is_text = suffix_of(path) not in RECORD_SUFFIXES and path.suffix.lower() not in COMPRESSIONS
        check_download(path, may_be_html=is_text or "htm" in suffix_of(path))
    has_tables = any(suffix_of(path) in RECORD_SUFFIXES for path in sizes)
    named = set(source.paths)
    total, done, finished = sum(sizes.values()), 0, 0

    def on_read(size: int) -> None:
        nonlocal done
        done += size
        progress(_LABEL, min(done, total), total)

    for path, size in sizes.items():
        try:
            raw: io.BufferedReader = io.BufferedReader(_Watched(path, on_read), BLOCK)
            with raw:
                yield from _file_records(raw, path, source)
        except READ_ERRORS as error:
            raise unreadable(path, error) from None
        except NotText:
            if path in named or suffix_of(path) in JSON_SUFFIXES | TABLE_SUFFIXES:
                raise UserError(
                    f"{path} is not text: it is a PDF, or holds NUL bytes.",
                    "Use text, JSON Lines, CSV, Parquet or token files; unpack an archive.",
                ) from None
            note(NOT_TEXT, path)
        else:
            if not size and suffix_of(path) in JSON_SUFFIXES | TABLE_SUFFIXES:
                note(EMPTY, path)
            elif size and has_tables and suffix_of(path) not in RECORD_SUFFIXES and path not in named:
                note("Files read as plain text beside tables", path)
        done = finished = finished + size
    progress(_LABEL, total, total)


def _guarded(pieces: Iterator[T], path: Path) -> Iterator[T]:
    """Pieces are read by the record's user, outside `read_records`."""
    try:
        yield from pieces
    except READ_ERRORS as error:
        raise unreadable(path, error) from None


def _file_records(raw: io.BufferedReader, path: Path, source: Source) -> Iterator[Record]:
    suffix = suffix_of(path)
    if suffix in ARROW_SUFFIXES:
        yield from records_in(arrow_rows(raw, path, source), source)
    elif suffix in TOKEN_SUFFIXES:
        count("token files")
        yield TokenIds(str(path), _guarded(_token_pieces(decompressed(raw), path, source.token_type), path))
    else:
        file = TextFile(raw, path, source.encoding)
        count(TEXT_FILES)
        if suffix in JSON_SUFFIXES:
            yield from records_in(json_rows(file), source)
        elif suffix in TABLE_SUFFIXES:
            yield from csv_records(file, source)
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


def token_header(
    stream: io.BufferedReader, path: Path | str, declared: str | None
) -> tuple[np.dtype[Any], int]:
    """Reads past any header. Returns the type of the ids, and how many it promises."""
    head, promised = stream.peek(8), 0
    if head.startswith(b"\x93NUMPY"):
        try:
            is_first_version = npy.read_magic(stream)[0] == 1
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, by_column, dtype = read_header(stream)
        except ValueError as error:
            raise UserError(f"{path} is not a valid NumPy file: {error!s:.100}.", CUT_SHORT) from None
        if dtype.kind not in "iu" or (by_column and len(shape) > 1):
            raise UserError(f"{path} does not hold rows of token ids.", "Save a C-ordered array of integers.")
        promised = math.prod(shape)
    elif kind := _LLM_C_MAGIC.get(int.from_bytes(head[:4], "little")):
        promised = int.from_bytes(stream.read(1024)[8:12], "little")
        dtype = np.dtype(kind)
    elif declared:
        dtype = np.dtype(declared)
        count(BARE_TOKEN_FILES)
    else:
        raise UserError(
            f"{path} does not say how wide its token ids are.",
            'Add token_type = "uint16" or "uint32" under [data].',
        )
    return dtype, promised


def _token_pieces(stream: io.BufferedReader, path: Path, declared: str | None) -> Iterator[NDArray[Any]]:
    dtype, promised = token_header(stream, path, declared)
    while data := stream.read(MIB):
        if len(data) % dtype.itemsize:
            raise UserError(
                f"{path} ends in the middle of a {dtype} token.", f"Check [data] token_type. {CUT_SHORT}"
            )
        promised -= len(data) // dtype.itemsize
        yield np.frombuffer(data, dtype)
    if promised > 0:
        raise UserError(f"{path} is cut short by {promised:,} tokens.", "Download or write it again.")
