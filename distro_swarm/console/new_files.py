"""Text files that a command's flag asks for. They never replace an existing file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..protocol.errors import UserError


def check_new(path: Path | None, flag: str) -> None:
    """Call it before the work, so that a mistake costs no time."""
    if path and (path.exists() or not path.absolute().parent.is_dir()):
        raise UserError(f"{path} exists already, or its folder does not.", f"Give {flag} a new file's name.")


@contextmanager
def creating(path: Path, flag: str) -> Iterator[TextIO]:
    try:
        with path.open("x", newline="", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.", f"Give {flag} another place.") from None
