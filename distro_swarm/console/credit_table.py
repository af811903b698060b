"""Everyone's credit as a CSV file."""

import csv
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

from ..node.replay import CreditRow
from ..protocol.text import printable
from .new_files import creating


def _cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def write_credits(path: Path, rows: Sequence[CreditRow]) -> None:
    with creating(path, "--csv") as file:
        writer = csv.writer(file)
        writer.writerow(field.name for field in fields(CreditRow))
        writer.writerows(map(_cell, astuple(row)) for row in rows)
