"""Writes that a crash, a power cut or a full disk cannot leave half done."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

IS_WINDOWS = os.name == "nt"
_PARTIAL = ".partial"
_RETRY_SECONDS = (0.002, 0.01, 0.05, 0.2, 0.5)

T = TypeVar("T")


def once_free(action: Callable[[], T]) -> T:
    """Windows refuses to rename or delete a file that a reader or a virus scanner has open."""
    for seconds in _RETRY_SECONDS if IS_WINDOWS else ():
        with suppress(PermissionError):
            return action()
        time.sleep(seconds)
    return action()


def remove(path: Path) -> None:
    """On Windows a file that stays open stays, until the next start clears it away."""
    try:
        once_free(lambda: path.unlink(missing_ok=True))
    except PermissionError:
        if not IS_WINDOWS:
            raise


def sync_folder(folder: Path) -> None:
    """A new name lasts through a power cut only once its folder is synced."""
    with suppress(OSError):  # Windows and some network file systems cannot do it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_file(path: Path) -> None:
    """For a file that another writes, such as SQLite."""
    with path.open("rb+") as file:
        if sys.platform == "darwin":  # where fsync leaves it in the drive's cache
            import fcntl

            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
        else:
            os.fsync(file.fileno())


def make_folder(folder: Path, mode: int = 0o777) -> None:
    if not folder.is_dir():
        folder.mkdir(mode, parents=True, exist_ok=True)
        sync_folder(folder.parent)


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
        once_free(lambda: partial.replace(path))
    except BaseException:
        with suppress(OSError):
            remove(partial)
        raise
    if sync:
        sync_folder(path.parent)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, sync: bool = True) -> None:
    with replacing(path, mode=mode, sync=sync) as file:
        file.write(data)


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Clears what a killed process left. Call it only while holding the folder's lock."""
    for path in folder.glob(pattern + _PARTIAL):
        remove(path)
