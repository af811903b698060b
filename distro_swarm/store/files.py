"""Writes that a crash or a full disk cannot leave half done."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, *, mode: int = 0o644, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once the block has ended without an error."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, sync: bool = True) -> None:
    with replacing(path, mode=mode, sync=sync) as file:
        file.write(data)


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Clears what a killed process left. Call it only while holding the folder's lock."""
    for path in folder.glob(pattern + _PARTIAL):
        path.unlink(missing_ok=True)
