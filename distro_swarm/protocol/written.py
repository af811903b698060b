"""Files as people write them: in any usual encoding, line ending or spelling of a key."""

import json
import re
from pathlib import Path
from typing import Any

from .errors import UserError


def encoding_of(head: bytes, declared: str | None = None) -> str:
    """What a byte-order mark says; else the declared one; else UTF-8, or UTF-16 if NULs flank its ASCII."""
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    letter = re.search(rb"(?<=\0)[ -~]\0", head)  # detect_encoding expects ASCII at the start
    return declared or json.detect_encoding(head[letter.start() // 2 * 2 if letter else 0 :])


def decoded(path: Path, raw: bytes) -> str:
    try:
        return re.sub(r"\r+\n|\r", "\n", raw.decode(encoding_of(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text.", "Save the file as UTF-8.") from None


def with_plain_keys(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in table.items():
        plain = key.strip().lower().lstrip("-").replace("-", "_")
        if plain in folded:
            raise UserError(f"{path}: {key!r} is set twice, in different spellings.", "Remove one.")
        folded[plain] = value
    return folded
