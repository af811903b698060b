"""Writes that a crash, a power cut or a full disk cannot leave half done.

Names may be text, because a `Path` interns its name. With a checkpoint's 18,000, Python keeps rebuilding
its table of such strings, and holds up every thread meanwhile.
"""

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


def read_file(path: str, start: int = 0, size: int | None = None) -> bytes | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError), once_free(lambda: open(path, "rb", buffering=0)) as file:
        file.seek(start)
        return file.read(size or -1)
    return None


def remove(path: Path | str) -> None:
    """On Windows a file that stays open stays, until the next start clears it away."""
    try:
        once_free(lambda: os.unlink(path))
    except FileNotFoundError:
        pass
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
def replacing(path: Path | str, *, mode: int = 0o644, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once the block has ended without an error."""
    partial = f"{path}.{secrets.token_hex(4)}{_PARTIAL}"
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        once_free(lambda: os.replace(partial, path))
    except BaseException:
        with suppress(OSError):
            remove(partial)
        raise
    if sync:
        sync_folder(Path(path).parent)


def write_atomically(path: Path | str, data: bytes, *, mode: int = 0o644, sync: bool = True) -> None:
    with replacing(path, mode=mode, sync=sync) as file:
        file.write(data)


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Clears what a killed process left. Call it only while holding the folder's lock."""
    for path in folder.glob(pattern + _PARTIAL):
        remove(path)
