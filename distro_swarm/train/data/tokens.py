"""Records to token ids."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UserError
from .notes import count, note
from .records import EMPTY, Conversation, Document, Record, TokenIds
from .replies import conversation_tokens, flagged
from .shards import Items
from .tokenizer import Tokenizer

BATCH_CHARS = 1 << 19  # enough to keep the tokenizer's threads busy
BATCH_PIECES = 4_096

_KINDS = {Document: "documents", Conversation: "conversations", TokenIds: "lists of token ids"}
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
    number = 0
    for record in records:
        first = first or record
        if _is_sample(record) != _is_sample(first):
            raise UserError(
                f"The data mixes conversations with plain text: compare {first.place} with {record.place}.",
                "Use one kind in a run. Token ids with labels or a mask count as conversations.",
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
                check_ids(ids, vocabulary, record.place)
                for items in (
                    [ids.astype(dtype)]
                    if record.trained is None
                    else _masked_samples(ids, record.trained, context)
                ):
                    used = True
                    yield number, items
        elif (sample := conversation_tokens(record, tokenizer, context)) is not None:
            used = True
            yield number, sample
        if used:
            count(_KINDS[type(record)])
        elif not isinstance(record, Conversation):
            note(
                "Rows left out because all their tokens are masked" if _is_sample(record) else EMPTY,
                record.place,
            )
        number += used
    if isinstance(first, Conversation) and not number:
        raise UserError(
            f"No conversation has a reply to train on within its first {context} tokens ({first.place}).",
            'Give replies the role "assistant", or raise [model] context.',
        )


def check_ids(ids: NDArray[Any], vocabulary: int, place: str) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise UserError(
            f"{place} holds the token id {outside[0]}, and the model has {vocabulary:,} tokens.",
            "Use the model or [model] tokenizer that made these ids, and check [data] token_type.",
        )


def _masked_samples(ids: NDArray[Any], trained: NDArray[Any], context: int) -> Iterator[Items]:
    for start in range(0, len(ids) - 1, context):
        window = slice(start, start + context + 1)
        scored = np.append(False, trained[window][1:])  # the first token is the last sample's last
        if scored.any():
            yield flagged(ids[window].astype(np.uint32), scored)


def _is_sample(record: Record) -> bool:
    return isinstance(record, Conversation) or (isinstance(record, TokenIds) and record.trained is not None)
