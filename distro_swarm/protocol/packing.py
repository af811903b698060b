"""Shrinks a chunk of weights without loss.

The first bytes of all its 4-byte numbers come first, then the second bytes, and so on. That puts the
exponents, which vary little, side by side for zstd's entropy coder.
"""

import sys
from importlib import import_module
from typing import Any

from .errors import FormatError
from .limits import CHUNK_BYTES

zstd: Any = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

PLANES = 4
# Weights have no repeats to find, and short chance matches would only spoil the entropy coding.
_OPTIONS = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 6,
}


def pack_chunk(chunk: bytes) -> bytes:
    compressor = zstd.ZstdCompressor(options=_OPTIONS)
    planes = [compressor.compress(chunk[at::PLANES], compressor.FLUSH_BLOCK) for at in range(PLANES)]
    return b"".join([*planes, compressor.flush()])


def unpack_chunk(packed: bytes) -> bytes:
    """Raises `FormatError`."""
    decompressor = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 20})
    try:
        planes = decompressor.decompress(packed, CHUNK_BYTES + 1)
    except zstd.ZstdError as error:
        raise FormatError(f"it sent a packed chunk that is not valid: {error}") from None
    if not decompressor.eof or decompressor.unused_data or len(planes) > CHUNK_BYTES:
        raise FormatError("it sent a packed chunk that is cut short or oversized")
    chunk, start = bytearray(len(planes)), 0
    for at in range(PLANES):
        end = start + len(range(at, len(planes), PLANES))
        chunk[at::PLANES], start = planes[start:end], end
    return bytes(chunk)
