"""Records to token ids."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UserError
from .records import Conversation, Document, Record, TokenIds
from .shards import NOT_SCORED, STARTS_CONVERSATION, Items
from .templates import TemplateFailure
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

BATCH_CHARS = 1 << 19  # enough to keep the tokenizer's threads busy
BATCH_PIECES = 4_096

_Piece = tuple[int, str | NDArray[Any]]


def tokenize(
    records: Iterable[Record], tokenizer: Tokenizer, vocabulary: int, context: int
) -> Iterator[tuple[int, Items]]:
    """(record number, token ids) pieces, with ids below `vocabulary`."""
    batch: list[_Piece] = []
    size = 0
    for piece in _pieces(records, tokenizer, vocabulary, context):
        batch.append(piece)
        size += len(piece[1])
        if size >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield from _encoded(batch, tokenizer, vocabulary)
            batch, size = [], 0
    yield from _encoded(batch, tokenizer, vocabulary)


def _encoded(batch: list[_Piece], tokenizer: Tokenizer, vocabulary: int) -> Iterator[tuple[int, Items]]:
    encoded = iter(tokenizer.encode([piece for _, piece in batch if isinstance(piece, str)]))
    dtype = np.min_scalar_type(vocabulary - 1)
    for number, piece in batch:
        yield number, next(encoded).astype(dtype, copy=False) if isinstance(piece, str) else piece


def _pieces(
    records: Iterable[Record], tokenizer: Tokenizer, vocabulary: int, context: int
) -> Iterator[_Piece]:
    dtype = np.min_scalar_type(vocabulary - 1)
    start = np.array([] if tokenizer.start is None else [tokenizer.start], dtype)
    end = np.array([tokenizer.end], dtype)
    first: Record | None = None
    number, unanswered, first_unanswered = 0, 0, ""
    for record in records:
        first = first or record
        if isinstance(record, Conversation) != isinstance(first, Conversation):
            raise UserError(
                f"The data mixes conversations with plain text: compare {first.place} with {record.place}.",
                "Use one kind in a run.",
            )
        used = False
        if isinstance(record, Document):
            for text in record.pieces:
                if not used and len(start):
                    yield number, start
                used = True
                yield number, text
            if used:
                yield number, end
        elif isinstance(record, TokenIds):
            for ids in record.pieces:
                _check_ids(ids, vocabulary, record.place)
                used = True
                yield number, ids.astype(dtype)
        elif (flagged := conversation_tokens(record, tokenizer, context)) is not None:
            used = True
            yield number, flagged
        else:
            unanswered, first_unanswered = unanswered + 1, first_unanswered or record.place
        number += used
    if unanswered and not number:
        raise UserError(
            f"No conversation has a reply within its first {context} tokens ({first_unanswered}).",
            'Give replies the role "assistant", or raise [model] context.',
        )
    if unanswered:
        message = "Skipped %d conversations with no reply in their first %d tokens, such as %r."
        log.warning(message, unanswered, context, first_unanswered)


def _check_ids(ids: NDArray[Any], vocabulary: int, place: str) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise UserError(
            f"{place} holds the token id {outside[0]}, and the model has {vocabulary:,} tokens.",
            "Use the model or [model] tokenizer that made these ids, and check [data] token_type.",
        )


def conversation_tokens(conversation: Conversation, tokenizer: Tokenizer, context: int) -> Items | None:
    """Flagged ids in which only the assistant's replies are scored. None if no reply fits the context."""
    try:
        text = tokenizer.render_chat(conversation.messages)
        spans = list(_reply_spans(conversation, text, tokenizer))
    except TemplateFailure as error:
        raise UserError(
            f"{conversation.place}: the model's chat template refuses this: {error!s:.200}",
            "Correct that record.",
        ) from None
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    ids = np.array(encoding.ids[: context + 1], np.uint32)
    offsets = np.array(encoding.offsets[: context + 1]).reshape(-1, 2)  # characters: (tokens, from and to)
    scored = np.zeros(len(ids), bool)
    for start, end in spans:
        scored |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
    if not scored[1:].any():
        return None
    ids[~scored] |= NOT_SCORED
    ids[0] |= STARTS_CONVERSATION
    return ids[: np.flatnonzero(scored)[-1] + 1]


def _reply_spans(conversation: Conversation, text: str, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Where each reply lies in `text`, with the marker that ends it, so that the model learns to stop."""
    messages, end = conversation.messages, 0
    for index, message in enumerate(messages):
        reply = message["content"].strip()
        if message["role"] != "assistant" or not index or not reply:
            continue
        # A marker in the reply's place shows where it starts, even if the prompt quotes the reply.
        marked = [*messages[:index], {**message, "content": "\ue000"}, *messages[index + 1 :]]
        before, found, after = tokenizer.render_chat(marked).partition("\ue000")
        start = max(end, len(before))
        if not found or not text.startswith(before) or not text.endswith(after):
            if (start := text.find(reply, end)) < 0:
                continue
            end = start + len(reply)
        else:
            end = len(text) - len(after)
        closing = tokenizer.backend.encode(text[end : end + 64], add_special_tokens=False)
        following = zip(closing.ids[:3], closing.offsets, strict=False)
        end += next((span[1] for id, span in following if id in tokenizer.markers), 0)
        yield start, end
