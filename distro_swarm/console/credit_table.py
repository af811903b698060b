"""Everyone's credit as a CSV file."""

import csv
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

from ..node.replay import CreditRow
from ..protocol.errors import UserError
from ..protocol.text import printable


def check_writable(path: Path) -> None:
    if path.exists() or not path.absolute().parent.is_dir():
        raise UserError(f"{path} exists already, or its folder does not.", "Give --csv a new file's name.")


def _cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def write_credits(path: Path, rows: Sequence[CreditRow]) -> None:
    try:
        with path.open("x", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(field.name for field in fields(CreditRow))
            writer.writerows(map(_cell, astuple(row)) for row in rows)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.", "Give --csv another place.") from None
