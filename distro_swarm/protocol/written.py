"""Settings files as people write them: in any usual encoding, line ending or spelling of a key."""

import codecs
import re
from pathlib import Path
from typing import Any

from .errors import UserError


def decoded(path: Path, raw: bytes) -> str:
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r+\n|\r", "\n", raw.decode("utf-16" if is_wide else "utf-8-sig"))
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
