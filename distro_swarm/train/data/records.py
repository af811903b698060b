"""What a row of any table holds: a document, a conversation or token ids."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UserError

TEXT_COLUMNS = ("text", "content", "body", "document")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
TOKEN_COLUMNS = ("input_ids", "tokens")
KNOWN_COLUMNS = (*TEXT_COLUMNS, *CHAT_COLUMNS, *TOKEN_COLUMNS)
_PAIRS = (("prompt", "completion"), ("prompt", "response"))
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Document(NamedTuple):
    place: str  # file and line, for messages
    pieces: Iterable[str]


class Conversation(NamedTuple):
    place: str
    messages: list[dict[str, str]]  # role, content


class TokenIds(NamedTuple):
    place: str
    pieces: Iterable[NDArray[Any]]


Record = Document | Conversation | TokenIds


def plain_name(name: object) -> str:
    return str(name).strip().lower()


def find_columns(names: Sequence[str], wanted: str | None) -> list[list[str]]:
    """Every way to read a table with these columns: one column, or a prompt and its reply."""
    if wanted and names.count(wanted) == 1:
        return [[wanted]]
    known = (plain_name(wanted),) if wanted else KNOWN_COLUMNS
    found = [[name] for name in names if plain_name(name) in known]
    if found or wanted:
        return found
    spelled = {plain_name(name): name for name in names}
    return [[spelled[name] for name in pair] for pair in _PAIRS if set(pair) <= set(spelled)]


def choose_columns(names: Sequence[str], wanted: str | None, place: str) -> list[str]:
    found = find_columns(names, wanted)
    if len(found) == 1:
        return found[0]
    remedy = 'Name the right one under [data], as column = "NAME".'
    if found:
        raise UserError(f"{place}: the text could be in {' or '.join(repr(c[-1]) for c in found)}.", remedy)
    remedy += ' To leave a file out, use a pattern, such as path = "corpus/**/*.txt".'
    listed = ", ".join(f"{name!r:.40}" for name in names[:12]) or "none"
    raise UserError(f"{place}: there is no column {wanted or 'text'!r}; the columns are {listed}.", remedy)


def row_record(row: Mapping[str, Any], columns: Sequence[str], place: str) -> Record | None:
    """None for an empty row."""
    values = [_field(row, column, place) for column in columns]
    if len(values) == 2:
        turns = [
            value if isinstance(value, list) else [{"role": role, "content": value}]
            for role, value in zip(("user", "assistant"), values, strict=True)
        ]
        return _conversation(turns[0] + turns[1], place)
    value = values[0]
    if isinstance(value, str) and value.strip() and plain_name(columns[0]) in (*CHAT_COLUMNS, "input_ids"):
        try:
            value = json.loads(value)  # a list in a CSV cell
        except (ValueError, RecursionError):
            raise UserError(f"{place}: {columns[0]!r} is not a JSON list.", "Correct that record.") from None
    if isinstance(value, str):
        text = tidy(value, place)
        return Document(place, [text]) if text else None
    if value is None or value == []:
        return None
    if isinstance(value, list) and isinstance(value[0], dict):
        return _conversation(value, place)
    if isinstance(value, list) and all(type(token) is int and abs(token) < 2**62 for token in value):
        return TokenIds(place, [np.array(value)])
    raise UserError(
        f"{place}: {columns[0]!r} holds {value!r:.40}, which is not text, messages or token ids.",
        "Correct that record, or name another column under [data].",
    )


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


def _field(row: Mapping[str, Any], column: str, place: str) -> Any:
    if column in row:
        return row[column]
    for name, value in row.items():
        if plain_name(name) == plain_name(column):
            return value
    raise UserError(f"{place}: this record has no {column!r}.", "Correct or remove it.")


def _conversation(turns: list[Any], place: str) -> Conversation:
    messages = []
    for number, turn in enumerate(turns, 1):
        fields = {plain_name(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise UserError(
                f"{place}: message {number} lacks a role or its text.",
                'Write each as {"role": "user", "content": "..."}.',
            )
        role = _ROLE_ALIASES.get(plain_name(role), plain_name(role))
        if role not in _ROLES:  # a misspelt "assistant" would quietly drop its replies from the loss
            raise UserError(
                f"{place}: message {number} has the unknown role {role!r:.40}.",
                f"Use one of: {', '.join(_ROLES)}.",
            )
        messages.append({"role": role, "content": tidy(content, place)})
    return Conversation(place, messages)
