"""A run's data as its model will see it, read as `build_manifest` reads it, with nothing stored."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from ..protocol.errors import UserError
from .data.notes import Note, collected
from .data.shards import NOT_SCORED, TOKEN_BITS, Items, decode_shard
from .data.sources import Progress, Source
from .data.tokenizer import Tokenizer
from .run_data import encode, note_idle_settings, sources_of
from .runfile import RunFile
from .shapes_only import shapes_only
from .tasks.catalog import draft_model
from .tasks.causal_lm import preview_causal_lm
from .tasks.language import TokenShard
from .tasks.objective import Encoder, spread

Sample = list[tuple[str, bool]]  # stretches of text, and whether each is trained on


@dataclass(frozen=True)
class Preview:
    samples: list[Sample]
    unit: str  # "tokens" or "pictures"
    training: int
    held_out: int
    trained: int  # of the training tokens, those that are not context only
    used: dict[str, int]
    notes: list[Note]


def preview(
    run_file: RunFile, progress: Progress, *, samples: int, limit: int | None, private_data: Path | None
) -> Preview:
    """Reads at most `limit` records of the training data."""
    data, sources = run_file.data, sources_of(run_file)
    if run_file.model.task:
        raise run_file.error("your own task makes its own batches.", "Call its batch() to see them.")
    if data.private != (private_data is not None):
        raise UserError(
            f"In this run the data is {'private' if data.private else 'named in the run file'}.",
            "Add --data PATH to see what a peer would train on." if data.private else "Leave out --data.",
        )
    encoder, training = _encoder(run_file, sources.training, progress), sources.training
    if private_data:
        training = Source((private_data,), column=data.column, token_type=data.token_type)
    assert training
    sources = sources._replace(training=replace(training, limit=limit))
    trained = 0
    shards: list[Items] = []  # only the first

    def take(shard: bytes) -> bytes:
        nonlocal trained
        items = decode_shard([shard])
        trained += int((items & NOT_SCORED == 0).sum()) if items.itemsize == 4 else len(items)
        if not shards:
            shards.append(items)
        return b""

    with collected() as notes:
        sharded, held_out = encode(sources, encoder, take, progress)
        if limit is None:
            note_idle_settings(run_file, notes)
    assert sharded
    return Preview(
        _samples(shards[0], encoder.tokenizer, encoder.fewest - 1, samples) if encoder.tokenizer else [],
        "tokens" if encoder.tokenizer else "pictures",
        sharded.extent.items,
        0 if held_out is None else len(held_out),
        trained,
        dict(notes.used),
        list(notes.remarks.values()),
    )


def _encoder(run_file: RunFile, source: Source | None, progress: Progress) -> Encoder:
    """No weights are made or fetched."""
    if run_file.model.name:
        return preview_causal_lm(run_file, run_file.model.name)
    with shapes_only():
        draft = draft_model(run_file, source, progress)
    assert draft.encoder
    return draft.encoder


def _samples(items: Items, tokenizer: Tokenizer, context: int, wanted: int) -> list[Sample]:
    shard = TokenShard(items, int(TOKEN_BITS), context)
    chosen = itertools.chain.from_iterable(spread(len(shard), wanted, wanted))
    return [_stretches(shard[index].tolist(), tokenizer) for index in chosen]


def _stretches(flagged: list[int], tokenizer: Tokenizer) -> Sample:
    """Decodes from the start each time, because a stretch alone may lose its leading space."""
    ids = [token & int(TOKEN_BITS) for token in flagged]
    stretches, end, shown = [], 0, ""
    for is_trained, run in itertools.groupby(not token & int(NOT_SCORED) for token in flagged):
        end += len(list(run))
        text = tokenizer.decode(ids[:end], with_markers=True)
        stretches.append((text[len(shown) :], is_trained))
        shown = text
    return stretches
