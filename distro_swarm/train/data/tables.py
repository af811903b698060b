"""Files and data sets with one record to a row: JSON, CSV, Parquet and Hugging Face data sets."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ...protocol.errors import UserError
from ...protocol.limits import MIB
from ..requirements import require
from .decoding import MAX_RECORD_CHARS, TextFile
from .downloads import CUT_SHORT
from .fields import plain_name
from .notes import count, note
from .records import SIDE_COLUMNS, Record, choose_columns, find_columns, note_unused, row_record
from .sources import Source, suffix_of

TABLES = "tables"
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
MAX_TITLE_LINES = 20
_JSON = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")

Rows = Iterator[tuple[str, Any]]  # each with its place


def records_in(rows: Rows, source: Source) -> Iterator[Record]:
    count(TABLES)
    columns = None
    for place, row in rows:
        if isinstance(row, str | list):  # a bare text, or a bare list of messages
            record = row_record({"record": row}, ["record"], place)
        elif isinstance(row, dict):
            columns = columns or choose_columns(list(row), source, place)
            record = row_record(row, columns, place)
        else:
            raise UserError(f"{place}: {row!r:.40} is not a record.", 'Write each as {"text": "..."}.')
        if record is not None:
            yield record


def json_rows(file: TextFile) -> Rows:
    for number, line in enumerate(filter(str.strip, file.lines())):
        is_list = suffix_of(file.path) == ".json" and line.lstrip()[0] == "["
        if number == 0 and (is_list or line.strip() in ("[", "{", "[{")):
            text = (line + file.rest()).strip()
            yield from _json_values(file, text[1:-1] if text[0] + text[-1] == "[]" else text)
        else:
            yield from _json_values(file, line)


def _json_values(file: TextFile, text: str) -> Rows:
    """Each value in `text`, which starts on the file's current line. One at a time, to know their lines."""
    line, start, end = file.line, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = file.line + text.count("\n", 0, min(getattr(error, "pos", start), len(text) - 1))
            reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
            cause = f"{file.path}, line {line}, is not valid JSON: {reason!s:.80}."
            raise UserError(cause, f"Correct or remove that record. {CUT_SHORT}") from None
        yield f"{file.path}, line {line}", row


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _csv_header(file: TextFile, lines: Iterator[str], source: Source) -> tuple[list[str], str] | None:
    """The first line that names the column, and the delimiter under which it does."""
    delimiters = "\t" + DELIMITERS if suffix_of(file.path) == ".tsv" else DELIMITERS
    first: tuple[list[str], str] | None = None
    titles = 0
    for line in itertools.islice(filter(str.strip, lines), MAX_TITLE_LINES):
        if declared := re.fullmatch(r'"?sep=(.)"?\s*', line):  # Excel's hint
            delimiters = declared[1]
            continue
        splits = sorted(((_cells(line, mark), mark) for mark in delimiters), key=lambda split: -len(split[0]))
        for names, delimiter in splits:
            if find_columns(names, source.column, source.prompt_column):
                if first:
                    note("Lines above the header left out", first[1], titles)
                return names, delimiter
        first = first or (splits[0][0], f"{file.path}, line {file.line}")
        titles += 1
    if first:
        choose_columns(first[0], source, first[1])  # raises, listing what the first line holds
    return None


def _pairs_its_quotes(lines: Iterable[str]) -> bool:
    try:
        return all(True for _ in csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error:
        return False


def _is_plain_tsv(file: TextFile, source: Source, width: int) -> bool:
    """Spreadsheets quote cells, and other programs write a row to a line, with quotes as mere text.

    It is the second kind if every line is a whole row, and some line makes no sense as the first kind.
    """
    with file.path.open("rb") as raw:
        lines = itertools.islice(TextFile(raw, file.path, source.encoding).lines(), file.line, None)
        if width == 1:
            return not _pairs_its_quotes(lines)
        has_stray_quote = False
        for line in filter(str.strip, lines):
            if line.count("\t") != width - 1:
                return False
            has_stray_quote = has_stray_quote or ('"' in line and not _pairs_its_quotes([line]))
        return has_stray_quote


def csv_records(file: TextFile, source: Source) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = file.lines()
    if not (header := _csv_header(file, lines, source)):
        return
    count(TABLES)
    names, delimiter = header
    is_tsv = suffix_of(file.path) == ".tsv" if len(names) == 1 else delimiter == "\t"
    if is_plain := is_tsv and _is_plain_tsv(file, source, len(names)):
        note("Tab-separated files whose quotes do not pair up on each line, and are read as text", file.path)
    if len(names) == 1:
        delimiter = _NO_DELIMITER  # which one the writer had in mind does not show, so each is just text
    columns = choose_columns(names, source, f"{file.path}, line {file.line}")
    fewest = max(index for index, name in enumerate(names) if name in columns) + 1
    plain_names = list(map(plain_name, names))
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=None if is_plain else '"', skipinitialspace=True, strict=True
    )
    while True:
        first_line = file.line + 1
        place = f"{file.path}, line {first_line}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f"{place}: the quotes do not pair up ({error}).",
                f'Inside a quoted cell, write " as "". {CUT_SHORT}',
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
        if is_tsv and file.line > first_line:
            note("Tab-separated rows that a quote carries over several lines", place)
        if record := row_record(dict(zip(names, cells, strict=False)), columns, place):
            yield record


def _without_nulls(value: Any) -> Any:
    """Arrow gives each message and tool call the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_without_nulls, value))
    return value


def _arrow_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _without_nulls(value) for name, value in row.items()}


def arrow_rows(raw: BinaryIO, path: Path, source: Source) -> Rows:
    """Parquet, or the Arrow files of a saved data set."""
    require("pyarrow", f"Reading {path}")
    import pyarrow
    import pyarrow.parquet

    is_parquet = suffix_of(path) == ".parquet"
    try:
        if is_parquet:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=MIB, pre_buffer=False)
        else:
            table = pyarrow.ipc.open_stream(raw)
        names = (table.schema_arrow if is_parquet else table.schema).names
        columns = choose_columns(names, source, str(path))
        read = [name for name in names if name in columns or plain_name(name) in SIDE_COLUMNS]
        number = 0
        for batch in table.iter_batches(256, columns=read, use_threads=False) if is_parquet else table:
            for name in names:
                if name not in read:
                    note_unused(name, str(path), len(batch))
            for row in batch.select(read).to_pylist():
                number += 1
                yield f"{path}, row {number}", _arrow_row(row)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{path} is not valid {kind}: {error!s:.200}", CUT_SHORT) from None


@contextmanager
def _dataset(source: Source) -> Iterator[Any]:
    require("datasets", "Reading a Hugging Face data set")
    import datasets

    try:
        yield datasets.load_dataset(source.dataset, source.subset, split=source.split, streaming=True)
    except Exception as error:  # datasets passes on the errors of a dozen libraries
        raise UserError(
            f"Cannot read the data set {source.dataset}: {' '.join(str(error).split()):.300}.",
            "Check [data] dataset, subset and split, and for a gated one run `hf auth login`.",
        ) from None


def dataset_files(source: Source) -> int:
    with _dataset(source) as stream:
        return int(stream.num_shards)


def dataset_rows(source: Source) -> Rows:
    with _dataset(source) as stream:
        rows = stream if source.file is None else stream.shard(stream.num_shards, source.file)
        for number, row in enumerate(rows, 1):
            yield f"{source.dataset}, row {number}", _arrow_row(row)
