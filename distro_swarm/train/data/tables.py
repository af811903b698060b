"""Files and data sets with one record to a row: JSON, CSV, Parquet and Hugging Face data sets."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...protocol.errors import UserError
from ...protocol.limits import MIB
from ..extras import require
from .decoding import MAX_RECORD_CHARS, TextFile
from .records import Record, choose_columns, find_columns, plain_name, row_record
from .sources import Source, suffix_of

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
MAX_TITLE_LINES = 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def _records(rows: Iterable[tuple[str, Any]], wanted: str | None) -> Iterator[Record]:
    columns = None
    for place, row in rows:
        if isinstance(row, str | list):  # a bare text, or a bare list of messages
            record = row_record({"record": row}, ["record"], place)
        elif isinstance(row, dict):
            columns = columns or choose_columns(list(row), wanted, place)
            record = row_record(row, columns, place)
        else:
            raise UserError(f"{place}: {row!r:.40} is not a record.", 'Write each as {"text": "..."}.')
        if record is not None:
            yield record


def json_records(file: TextFile, column: str | None) -> Iterator[Record]:
    return _records(_json_rows(file), column)


def _json_rows(file: TextFile) -> Iterator[tuple[str, Any]]:
    lines = file.lines()
    first = True
    for line in lines:
        if line.isspace() or not line:
            continue
        if first and (
            line.strip() in ("[", "{", "[{") or (suffix_of(file.path) == ".json" and line.lstrip()[0] == "[")
        ):
            yield from _json_document(file, itertools.chain([line], lines))
            return
        first = False
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise _bad_json(file.path, file.line, error) from None
        yield f"{file.path}, line {file.line}", row


def _json_document(file: TextFile, lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """One list of records, or records that each span several lines."""
    first_line, parts, size = file.line, [], 0
    for part in lines:
        parts.append(part)
        if (size := size + len(part)) > MAX_RECORD_CHARS:
            raise UserError(
                f"{file.path} is one JSON document of over {MAX_RECORD_CHARS // MIB} MiB.",
                "Convert it to JSON Lines, which can be any size: jq -c '.[]' FILE",
            )
    text = "".join(parts).strip()
    if text[0] == "[":
        if text[-1] != "]":
            raise _bad_json(file.path, file.line, ValueError("the list is not closed"))
        text = text[1:-1]
    decoder, line, start, end = json.JSONDecoder(strict=False), first_line, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _bad_json(file.path, first_line + getattr(error, "lineno", 1) - 1, error) from None
        yield f"{file.path}, line {line}", row


def _bad_json(path: Path, line: int, error: Exception) -> UserError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else f"{error!s:.80}"
    return UserError(f"{path}, line {line}, is not valid JSON: {reason}.", "Correct or remove that record.")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _csv_header(file: TextFile, lines: Iterator[str], column: str | None) -> tuple[list[str], str] | None:
    """The first line that names the column, and the delimiter under which it does."""
    delimiters = "\t" + DELIMITERS if suffix_of(file.path) == ".tsv" else DELIMITERS
    first: tuple[list[str], str] | None = None
    for line in itertools.islice(filter(str.strip, lines), MAX_TITLE_LINES):
        if declared := re.fullmatch(r'"?sep=(.)"?\s*', line):  # Excel's hint
            delimiters = declared[1]
            continue
        splits = sorted(((_cells(line, mark), mark) for mark in delimiters), key=lambda split: -len(split[0]))
        for names, delimiter in splits:
            if find_columns(names, column):
                return names, delimiter
        first = first or (splits[0][0], f"{file.path}, line {file.line}")
    if first:
        choose_columns(first[0], column, first[1])  # raises, listing what the first line holds
    return None


def csv_records(file: TextFile, column: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = file.lines()
    if not (header := _csv_header(file, lines, column)):
        return
    names, delimiter = header
    if len(names) == 1:
        delimiter = _NO_DELIMITER  # which one the writer had in mind does not show, so each is just text
    columns = choose_columns(names, column, f"{file.path}, line {file.line}")
    fewest = max(index for index, name in enumerate(names) if name in columns) + 1
    plain_names = list(map(plain_name, names))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"{file.path}, line {file.line + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f"{place}: the quotes do not pair up ({error}).", 'Inside a quoted cell, write " as "".'
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)) or list(map(plain_name, cells)) == plain_names:
            continue  # an empty row, or the header again where two files were joined
        if len(cells) < fewest or any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{place} has {len(cells)} cells, and the header has {len(names)}.",
                f"Put quotes around text that holds {delimiter!r} or a line break, or remove the line.",
            )
        if record := row_record(dict(zip(names, cells, strict=False)), columns, place):
            yield record


def parquet_records(raw: BinaryIO, path: Path, column: str | None) -> Iterator[Record]:
    require("pyarrow", f"Reading {path}")
    import pyarrow
    import pyarrow.parquet

    def rows() -> Iterator[tuple[str, Any]]:
        try:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=MIB, pre_buffer=False)
            columns = choose_columns(table.schema_arrow.names, column, str(path))
            batches = table.iter_batches(256, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", row
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(
                f"{path} is not valid Parquet: {error!s:.200}", "Download or write it again."
            ) from None

    return _records(rows(), column)


def dataset_records(source: Source) -> Iterator[Record]:
    require("datasets", "Reading a Hugging Face data set")
    import datasets

    def rows() -> Iterator[tuple[str, Any]]:
        try:
            stream = datasets.load_dataset(source.dataset, source.subset, split=source.split, streaming=True)
            for number, row in enumerate(stream, 1):
                yield f"{source.dataset}, row {number}", row
        except Exception as error:  # datasets passes on the errors of a dozen libraries
            raise UserError(
                f"Cannot read the data set {source.dataset}: {' '.join(str(error).split()):.300}.",
                "Check [data] dataset, subset and split, and for a gated one run `hf auth login`.",
            ) from None

    return _records(rows(), source.column)
