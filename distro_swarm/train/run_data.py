"""The data that a run file names: its sources, and their shards."""

from collections.abc import Callable
from typing import NamedTuple

from ..protocol.errors import UserError
from .data.notes import Notes, note
from .data.reading import BARE_TOKEN_FILES, TEXT_FILES
from .data.shards import Items, Sharded
from .data.sources import Progress, Source
from .data.tables import TABLES
from .runfile import RunFile
from .stdlib_text import stdlib_files
from .tasks.objective import Encoder


class Sources(NamedTuple):
    training: Source | None  # None where each peer or the task brings it
    held_out: Source | None


def sources_of(run_file: RunFile) -> Sources:
    """Checks the paths, so that a wrong one does not wait for a model's download."""
    data = run_file.data

    def source(paths: tuple[str, ...], split: str, dataset: str | None = None) -> Source:
        found = Source(
            tuple(map(run_file.resolve, paths)),
            dataset and run_file.folder_or_name(dataset),
            data.subset,
            split,
            data.column,
            data.encoding,
            data.token_type,
            data.prompt_column,
        )
        found.files()
        return found

    if data.private or run_file.model.task:
        training = None
    elif data.path or data.dataset:
        training = source(data.path, data.split, data.dataset)
    else:
        training = Source(tuple(stdlib_files()))
    return Sources(training, source(data.held_out, "test") if data.held_out else None)


def encode(
    sources: Sources, encoder: Encoder, put: Callable[[bytes], bytes], progress: Progress
) -> tuple[Sharded | None, Items | None]:
    """The training shards, which go to `put`, and the held-out items."""
    held_out = None if sources.held_out is None else _first_shard(sources.held_out, encoder)
    if sources.training is None:
        return None, held_out
    sharded = encoder.write(sources.training, put, progress, hold_out=held_out is None)
    return sharded, sharded.held_out if held_out is None else held_out


def _first_shard(source: Source, encoder: Encoder) -> Items:
    for block in encoder.blocks(source, only_first=True):
        if len(block) >= encoder.per_shard:
            note(
                f"Sources whose held-out data after {encoder.per_shard:,} tokens or pictures is left out",
                source,
            )
        return block[: encoder.per_shard]
    raise UserError(f"The held-out data in {source} is empty.", "Fill it, or remove [data] held_out.")


def note_idle_settings(run_file: RunFile, notes: Notes) -> None:
    """Call it once the data is read."""
    data = run_file.data
    for key, is_idle in {
        "column": not (data.private or notes.used[TABLES]),
        "token_type": not (data.private or notes.used[BARE_TOKEN_FILES]),
        "encoding": not notes.used[TEXT_FILES],
    }.items():
        if is_idle and getattr(data, key):
            note(f"Settings that apply to none of the data ([data] {key})", run_file.path)
