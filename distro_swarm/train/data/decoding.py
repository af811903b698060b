"""Bytes on disk to text with `\\n` line ends, whatever the compression, encoding and platform."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...protocol.errors import UserError
from ...protocol.limits import KIB, MIB
from ..extras import require

MAX_RECORD_CHARS = 64 * MIB
BLOCK = 64 * KIB
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_MARKS = (  # UTF-32's begin with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Undecodable bytes become a NUL, which no text holds. Raising instead would lose the line number.
codecs.register_error("distro-mark", lambda error: ("\0", error.end))


class NotText(Exception):
    """A binary file."""


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a cut-off file for a whole one."""

    def __init__(self, raw: BinaryIO) -> None:
        self._parts = self._decompress(raw)
        self._rest = memoryview(b"")

    @staticmethod
    def _decompress(raw: BinaryIO) -> Iterator[bytes]:
        import zstandard

        frame = None
        while data := raw.read(KIB):  # little, because it may expand 30,000-fold
            while data:
                frame = frame or zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
                try:
                    yield frame.decompress(data)
                except zstandard.ZstdError as error:
                    raise OSError(str(error)) from None
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("the compressed file is cut short")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            if not self._rest:
                if (part := next(self._parts, None)) is None:
                    break
                self._rest = memoryview(part)
            size = min(len(buffer) - filled, len(self._rest))
            buffer[filled : filled + size] = self._rest[:size]
            self._rest, filled = self._rest[size:], filled + size
        return filled


def decompressed(raw: io.BufferedReader, path: Path) -> io.BufferedReader:
    """Goes by content, since browsers unpack a download and keep its name."""
    head = raw.peek(10)
    stream: Any
    if head.startswith(b"\x1f\x8b\x08"):
        stream = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        require("zstandard", f"Reading {path}")
        stream = _Zstd(raw)
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        stream = bz2.BZ2File(raw)
    elif head.startswith(b"\xfd7zXZ\0"):
        stream = lzma.LZMAFile(raw)  # noqa: SIM115 (the caller closes raw)
    else:
        return raw
    return io.BufferedReader(stream, BLOCK)


def _encoding_of(head: bytes, declared: str | None) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        return declared or "utf-8"
    for encoding in [declared] if declared else ["utf-16-le", "utf-16-be"]:
        sample = head.decode(encoding, "ignore")
        plain = len(re.findall(r"[\t\n\r -~]", sample))
        if not re.search(r"[\0-\x08]", sample) and (declared or 2 * plain > len(sample)):
            return encoding
    raise NotText


class TextFile:
    """`line` is the number of the last line handed out."""

    def __init__(self, raw: io.BufferedReader, path: Path, encoding: str | None) -> None:
        stream = decompressed(raw, path)
        head = stream.peek(4 * KIB)[: 4 * KIB]
        if head.startswith(b"%PDF-"):
            raise NotText
        self.path, self.line = path, 0
        self._text = io.TextIOWrapper(stream, _encoding_of(head, encoding), errors="distro-mark")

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

    def _check(self, text: str) -> None:
        if (position := text.find("\0")) >= 0:
            line = self.line + 1 + text.count("\n", 0, position)
            raise UserError(
                f"{self.path}, line {line}, is not {self._text.encoding.removesuffix('-sig').upper()} text.",
                'Save the file as UTF-8, or name its encoding under [data], such as encoding = "cp1252".',
            )
