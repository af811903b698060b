"""Bytes on disk to text with `\\n` line ends, whatever the compression, encoding and platform."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...protocol.errors import UserError
from ...protocol.limits import KIB, MIB
from ...protocol.packing import zstd
from ...protocol.written import encoding_of

MAX_RECORD_CHARS = 64 * MIB
BLOCK = 64 * KIB
_UNDECODED = re.compile("[\0\udc80-\udcff]")  # NUL, and what surrogateescape makes of a bad byte

READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class NotText(Exception):
    """A binary file."""


def _open_zstd(raw: io.BufferedReader) -> Any:
    return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})


_OPENERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": _open_zstd,
    rb"BZh.1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}


def decompressed(raw: io.BufferedReader) -> io.BufferedReader:
    """Goes by content, since browsers unpack a download and keep its name."""
    for magic, opener in _OPENERS.items():
        if re.match(magic, raw.peek(10)):
            return io.BufferedReader(opener(raw), BLOCK)
    return raw


class TextFile:
    """`line` is the number of the last line handed out."""

    def __init__(self, raw: io.BufferedReader, path: Path, encoding: str | None) -> None:
        stream = decompressed(raw)
        head = stream.peek(4 * KIB)[: 4 * KIB]
        found = encoding_of(head, encoding)
        lacks_ascii = not encoding and found.endswith(("-le", "-be")) and 4 * head.count(0) < len(head)
        if head.startswith(b"%PDF-") or "\0" in head.decode(found, "ignore") or lacks_ascii:
            raise NotText
        self.path, self.line = path, 0
        self._text = io.TextIOWrapper(stream, found, errors="surrogateescape")  # "strict" loses the line

    def blocks(self) -> Iterator[str]:
        while block := self._text.read(BLOCK):
            self._check(block)
            self.line += block.count("\n")
            yield block

    def lines(self) -> Iterator[str]:
        while line := self._text.readline(MAX_RECORD_CHARS + 1):
            self._check(line)
            self.line += 1
            if len(line) > MAX_RECORD_CHARS:
                raise UserError(
                    f"{self.path}, line {self.line}, is over the limit of {MAX_RECORD_CHARS // MIB} MiB.",
                    "Put each record on a line of its own.",
                )
            yield line.removeprefix("\ufeff")  # files joined with cat keep their marks

    def rest(self) -> str:
        """For a JSON document, which is read whole."""
        self._check(text := self._text.read(MAX_RECORD_CHARS + 1))
        if len(text) > MAX_RECORD_CHARS:
            raise UserError(
                f"{self.path} is one JSON document of over {MAX_RECORD_CHARS // MIB} MiB.",
                "Convert it to JSON Lines, which can be any size: jq -c '.[]' FILE",
            )
        return text

    def _check(self, text: str) -> None:
        if ("\0" in text or not text.isascii()) and (bad := _UNDECODED.search(text)):
            line = self.line + 1 + text.count("\n", 0, bad.start())
            raise UserError(
                f"{self.path}, line {line}, is not {self._text.encoding.removesuffix('-sig').upper()} text.",
                'Save the file as UTF-8, or name its encoding under [data], such as encoding = "cp1252".',
            )
