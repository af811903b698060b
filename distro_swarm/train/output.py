"""An output file or folder appears whole or not at all, and never replaces someone's files."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..protocol.errors import UserError
from ..store.files import replacing


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder.", "Choose a new folder.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    target = folder.resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        check_unused(folder)
        partial.mkdir(parents=True)
        yield partial
        if target.exists():  # keep it: it may be a shell's working directory
            for path in partial.iterdir():
                shutil.move(path, target)
        else:
            partial.rename(target)
    except OSError as error:
        raise UserError(
            f"Cannot write {folder}: {error.strerror or error}.", "Free some space, or choose another folder."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists():
            raise UserError(f"{path} already exists.", "Choose another name with --out.")
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}.", "Free some space, or choose another place."
        ) from None
