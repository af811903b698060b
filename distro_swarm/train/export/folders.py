"""An output file or folder appears whole or not at all, and never replaces someone's files."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import filelock
from safetensors import SafetensorError

from ...protocol.errors import UserError
from ...store.files import once_free, sync_folder

_SCRATCH = ".*." + "[0-9a-f]" * 8 + ".partial"


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = str(getattr(error, "strerror", None) or error)
        remedy = "Free some space, or choose" if "space" in reason or "quota" in reason else "Choose"
        raise UserError(f"Cannot write {path}: {reason}.", f"{remedy} another place.") from None


def check_unused(folder: Path) -> None:
    with _explaining(folder):
        if folder.exists() and not (folder.is_dir() and all(one.match(_SCRATCH) for one in folder.iterdir())):
            raise UserError(f"{folder} already exists and is not an empty folder.", "Choose a new folder.")


@contextmanager
def _scratch(place: Path, name: str) -> Iterator[Path]:
    """A hidden folder that is locked while in use. One that is not locked was left by a killed process."""
    for old in place.glob(_SCRATCH):
        with suppress(OSError):  # a lock's timeout is one
            with filelock.FileLock(old / "lock", timeout=0):
                pass
            shutil.rmtree(old)
    folder = place / f".{name}.{secrets.token_hex(4)}.partial"
    folder.mkdir()
    try:
        with filelock.FileLock(folder / "lock"):
            yield folder / "output"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    once_free(partial(source.rename, target))
    sync_folder(target.parent)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    check_unused(folder)
    with _explaining(folder):
        target = folder.resolve()
        exists = target.exists()  # then it stays: it may be a mounted disk, or a shell's working directory
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(target if exists else target.parent, target.name) as output:
            output.mkdir()
            yield output
            for path in filter(
                Path.is_file, output.rglob("*")
            ):  # safetensors writes files for their owner only
                path.chmod(output.stat().st_mode & 0o666)
            check_unused(folder)
            if exists:
                for path in list(output.iterdir()):
                    _move(path, target / path.name)
            else:
                _move(output, target)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    with _explaining(path):
        if path.exists():
            raise UserError(f"{path} already exists.", "Choose another name with --out.")
        with _scratch(path.parent, path.name) as output:
            with output.open("xb") as file:
                yield file
            _move(output, path)
