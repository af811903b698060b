"""The fields of a row or a message, and the text in them."""

import json
from collections.abc import Mapping
from typing import Any

from ...protocol.errors import UserError


def plain_name(name: object) -> str:
    return str(name).strip().lower()


def is_empty(value: object) -> bool:
    return value is None or value in ("", [], {})


class Fields:
    """Finds fields whatever their letter case, and knows which were never asked for."""

    def __init__(self, row: Mapping[str, Any], place: str) -> None:
        self.place, self._rest = place, dict(row)

    def _key(self, name: str) -> str | None:
        if name in self._rest:
            return name
        return next((key for key in self._rest if plain_name(key) == plain_name(name)), None)

    def required(self, name: str) -> Any:
        if (key := self._key(name)) is None:
            raise UserError(f"{self.place}: this record has no {name!r}.", "Correct or remove it.")
        return self._rest.pop(key)

    def peek(self, name: str) -> Any:
        return None if (key := self._key(name)) is None else self._rest[key]

    def take(self, *names: str) -> Any:
        """The first of them that is not empty, or None."""
        return next((self.required(name) for name in names if not is_empty(self.peek(name))), None)

    def take_json(self, name: str, kind: type) -> Any:
        value = self.take(name)
        return None if value is None else parsed(value, kind, name, self.place)

    def rest(self) -> dict[str, Any]:
        return {key: value for key, value in self._rest.items() if not is_empty(value)}


def parsed(value: Any, kind: type, name: str, place: str) -> Any:
    """A list or a dict, which a table may hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        shape = "list" if kind is list else "object"
        raise UserError(f"{place}: {name!r} is not a JSON {shape}.", "Correct that record.")
    return value


def tidy(text: str, place: str) -> str:
    """With `\\n` line ends, and without blank lines around it."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(
                f"{place}: the text holds half of a surrogate pair.", "Correct that record."
            ) from None
    return without_leading_blank_lines(text.removeprefix("\ufeff")).rstrip()


def without_leading_blank_lines(text: str) -> str:
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
