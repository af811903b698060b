"""What a row of any table holds: a document, a conversation or token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UserError
from .fields import Fields, is_empty, parsed, plain_name, tidy
from .messages import Message, read_message
from .notes import note
from .sources import Source

TEXT_COLUMNS = ("text", "content", "body", "document")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
TOKEN_COLUMNS = ("input_ids", "tokens")
KNOWN_COLUMNS = (*TEXT_COLUMNS, *CHAT_COLUMNS, *TOKEN_COLUMNS)
_PAIRS = (("prompt", "completion"), ("prompt", "response"))
_OTHER_PAIRS = (  # the first that fits
    *((ask, reply) for ask in ("instruction", "question") for reply in ("output", "response", "answer")),
    *(("query", "response"), ("problem", "solution"), ("input", "output")),
)
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# Read beside the main columns, in the rows that have them.
SIDE_COLUMNS = (
    *("system", "system_prompt", "history", "input", "context", "tools", "chat_template_kwargs"),
    *("weight", "label", "labels", "attention_mask", *_MASKS),
)
EMPTY = "Rows and files left out because they are empty"
_IGNORED_LABEL = -100


class Document(NamedTuple):
    place: str  # file and line, for messages
    pieces: Iterable[str]


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    untrained: frozenset[int] = frozenset()  # the indices of replies that are context only
    settings: Mapping[str, Any] = {}  # for the chat template, such as the tools


class TokenIds(NamedTuple):
    place: str
    pieces: Iterable[NDArray[Any]]
    trained: NDArray[np.bool_] | None = None  # for one piece; None: all of them


Record = Document | Conversation | TokenIds


def find_columns(names: Sequence[str], wanted: str | None, prompt: str | None = None) -> list[list[str]]:
    """Every way to read a table with these columns: one column, or a prompt and its reply."""
    if prompt:
        return [
            [*ask, *reply] for ask in find_columns(names, prompt) for reply in find_columns(names, wanted)
        ]
    if wanted and names.count(wanted) == 1:
        return [[wanted]]
    known = (plain_name(wanted),) if wanted else KNOWN_COLUMNS
    found = [[name] for name in names if plain_name(name) in known]
    if found or wanted:
        return found
    spelled = {plain_name(name): name for name in names}
    usual, other = (
        [[spelled[name] for name in pair] for pair in pairs if set(pair) <= set(spelled)]
        for pairs in (_PAIRS, _OTHER_PAIRS)
    )
    return usual or other[:1]


def choose_columns(names: Sequence[str], source: Source, place: str) -> list[str]:
    wanted, prompt = source.column, source.prompt_column
    found = find_columns(names, wanted, prompt)
    if len(found) == 1:
        return found[0]
    remedy = (
        'Name the right one under [data], as column = "NAME". '
        'If it holds replies, name their prompts too, as prompt_column = "NAME".'
    )
    if found:
        raise UserError(f"{place}: the text could be in {' or '.join(repr(c[-1]) for c in found)}.", remedy)
    remedy += ' To leave a file out, use a pattern, such as path = "corpus/**/*.txt".'
    listed = ", ".join(f"{name!r:.40}" for name in names[:12]) or "none"
    lacking = prompt if prompt and not find_columns(names, prompt) else wanted or "text"
    raise UserError(f"{place}: there is no column {lacking!r}; the columns are {listed}.", remedy)


def note_unused(field: str, place: str, times: int = 1) -> None:
    note(f"Values of the field {field!r:.40} left out", place, times)


def row_record(row: Mapping[str, Any], columns: Sequence[str], place: str) -> Record | None:
    """None for a row that gives nothing to train on."""
    fields = Fields(row, place)
    record = _record(fields, columns)
    for name in fields.rest() if record else ():
        note_unused(name, place)
    return record


def _record(fields: Fields, columns: Sequence[str]) -> Record | None:
    place, name = fields.place, plain_name(columns[0])
    value = fields.required(columns[0])
    if len(columns) == 2:
        if name in ("instruction", "question") and isinstance(value, str):
            details = fields.take("input", "context")
            value = value if details is None else f"{tidy(value, place)}\n\n{tidy(str(details), place)}"
        history = [
            {"role": role, "content": text}
            for pair in (fields.take_json("history", list) if _has_history(fields) else [])
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        reply = fields.required(columns[1])
        return _conversation([*history, *_turns("user", value), *_turns("assistant", reply)], fields)
    if isinstance(value, str) and value.strip() and name in (*CHAT_COLUMNS, "input_ids"):
        value = parsed(value, list, columns[0], place)
    if isinstance(value, str):
        value = tidy(value, place)
    if is_empty(value):
        note(EMPTY, place)
        return None
    if isinstance(value, str):
        return Document(place, [value])
    if isinstance(value, list) and isinstance(value[0], dict):
        return _conversation(value, fields)
    if _are_integers(value):
        return _token_ids(np.array(value), fields)
    raise UserError(
        f"{place}: {columns[0]!r} holds {value!r:.40}, which is not text, messages or token ids.",
        "Correct that record, or name another column under [data].",
    )


def _has_history(fields: Fields) -> bool:
    """Earlier turns, as [prompt, reply] pairs."""
    pairs = fields.peek("history")
    return isinstance(pairs, list) and bool(pairs) and all(isinstance(p, list) and len(p) == 2 for p in pairs)


def _turns(role: str, value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": str(value) if type(value) in (int, float) else value}]


def _conversation(turns: list[Any], fields: Fields) -> Conversation | None:
    place = fields.place
    weight, label = plain_name(fields.peek("weight")), plain_name(fields.peek("label"))
    if weight in ("0", "0.0") or label == "false":
        note("Rows left out for their weight of 0 or their label of false", place)
        return None
    if weight in ("1", "1.0"):
        fields.take("weight")
    if label == "true":
        fields.take("label")
    read = [read_message(turn, number, place) for number, turn in enumerate(turns, 1)]
    if read and read[0][0]["role"] != "system" and (system := fields.take("system", "system_prompt")):
        read.insert(0, read_message({"role": "system", "content": system}, 0, place))
    settings = dict(fields.take_json("chat_template_kwargs", dict) or {})
    if tools := fields.take_json("tools", list):
        settings["tools"] = tools
    untrained = frozenset(
        i for i, (one, is_trained) in enumerate(read) if one["role"] == "assistant" and not is_trained
    )
    return Conversation(place, [message for message, _ in read], untrained, settings)


def _are_integers(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and abs(item) < 2**62 for item in value)


def _token_ids(ids: NDArray[Any], fields: Fields) -> TokenIds:
    def beside(name: str) -> NDArray[Any] | None:
        """That field, if it has a number for each token."""
        value = fields.peek(name)
        if isinstance(value, str) and value.startswith("["):
            value = parsed(value, list, name, fields.place)
        if isinstance(value, list) and len(value) == len(ids) and all(isinstance(one, int) for one in value):
            fields.take(name)
            return np.array(value)
        return None

    masks = [mask != 0 for mask in map(beside, _MASKS) if mask is not None]
    if (labels := beside("labels")) is not None:
        shifted = np.append(_IGNORED_LABEL, labels[:-1])  # some tools store each token's successor
        fitting = [one for one in (labels, shifted) if ((one == ids) | (one == _IGNORED_LABEL)).all()]
        if fitting:
            masks.append(fitting[0] != _IGNORED_LABEL)
        else:
            note_unused("labels", fields.place)
    attention = beside("attention_mask")
    kept = slice(None) if attention is None else attention != 0
    return TokenIds(fields.place, [ids[kept]], np.all(masks, axis=0)[kept] if masks else None)
