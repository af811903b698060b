"""A run's data as its model will see it, read as `build_manifest` reads it, with nothing stored."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..protocol.errors import UserError
from .data.notes import Note, collected
from .data.shards import NOT_SCORED, TOKEN_BITS, Items, decode_shard
from .data.sources import Progress, Source
from .data.tokenizer import Tokenizer
from .parts import Plan, first_web_piece
from .run_data import note_idle_settings, plans_of, shared_held_out
from .runfile import RunFile
from .shapes_only import shapes_only
from .tasks.catalog import draft_model
from .tasks.causal_lm import preview_causal_lm
from .tasks.language import TokenShard
from .tasks.objective import Encoder, spread

STREAM_RECORDS = 10_000  # a stream may be too long to read whole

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
    sources: list[str]  # all those that the run file names


def preview(
    run_file: RunFile,
    progress: Progress,
    *,
    samples: int,
    limit: int | None,
    private_data: Path | None,
    source: str | None = None,
) -> Preview:
    """Reads at most `limit` records of the named source, or else of the first."""
    data, plans = run_file.data, plans_of(run_file)
    if run_file.model.task:
        raise run_file.error("your own task makes its own batches.", "Call its batch() to see them.")
    if data.private != (private_data is not None):
        raise UserError(
            f"In this run the data is {'private' if data.private else 'named in the run file'}.",
            "Add --data PATH to see what a peer would train on." if data.private else "Leave out --data.",
        )
    encoder = _encoder(run_file, [plan.source for plan in plans if not plan.urls], progress)
    if private_data:
        own = Source((private_data,), column=data.column, token_type=data.token_type)
        plans = [Plan("", 1, own, shared_held_out(run_file))]
    plan = _chosen(plans, source)
    limit = limit or (STREAM_RECORDS if plan.part_tokens else None)
    if plan.urls:
        encoder = replace(encoder, pieces=partial(first_web_piece, plan, encoder))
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
        held_out = None if plan.held_out is None else encoder.first_shard(plan.held_out)
        sharded = encoder.write(replace(plan.source, limit=limit), take, progress, hold_out=held_out is None)
        held_out = sharded.held_out if held_out is None else held_out
        if limit is None and len(plans) == 1:
            note_idle_settings(run_file, notes)
    return Preview(
        _samples(shards[0], encoder.tokenizer, encoder.fewest - 1, samples) if encoder.tokenizer else [],
        "tokens" if encoder.tokenizer else "pictures",
        sharded.extent.items,
        0 if held_out is None else len(held_out),
        trained,
        dict(notes.used),
        list(notes.remarks.values()),
        list(run_file.sources),
    )


def _chosen(plans: list[Plan], name: str | None) -> Plan:
    for plan in plans:
        if name is None or plan.name.casefold() == name.casefold():
            return plan
    raise UserError(f"The run has no source {name!r}.", f"It has: {', '.join(plan.name for plan in plans)}.")


def _encoder(run_file: RunFile, sources: list[Source], progress: Progress) -> Encoder:
    """No weights are made or fetched."""
    if run_file.model.name:
        return preview_causal_lm(run_file, run_file.model.name)
    with shapes_only():
        draft = draft_model(run_file, sources, progress)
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
