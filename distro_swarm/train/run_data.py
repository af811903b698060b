"""The data that a run file names."""

import re
from collections.abc import Callable
from pathlib import Path

from ..protocol.errors import UserError
from ..protocol.limits import MAX_LIST_LENGTH
from .data.notes import Notes, note
from .data.reading import BARE_TOKEN_FILES, TEXT_FILES
from .data.sources import Source
from .data.tables import TABLES
from .parts import Plan
from .runfile import RunFile
from .runfile.settings import SourceSection
from .stdlib_text import stdlib_files

ONLY_SOURCE = "data"  # the name of a run's data where its run file gives none
PART_TOKENS = 2**31


def source_of(data: SourceSection, paths: tuple[Path, ...], split: str, dataset: str | None = None) -> Source:
    """Checks the paths, so that a wrong one does not wait for a model's download."""
    found = Source(
        paths, dataset, data.subset, split, data.column, data.encoding, data.token_type, data.prompt_column
    )
    found.files()
    return found


def plan_of(name: str, data: SourceSection, resolve: Callable[[str], Path], dataset: str | None) -> Plan:
    def absolute(paths: tuple[str, ...]) -> tuple[Path, ...]:
        return tuple(resolve(path).absolute() if data.is_streamed else resolve(path) for path in paths)

    is_named = data.path or data.dataset or data.url
    return Plan(
        name,
        data.weight,
        source_of(data, absolute(data.path) if is_named else tuple(stdlib_files()), data.split, dataset),
        source_of(data, absolute(data.held_out), "test") if data.held_out else None,
        (data.part_tokens or PART_TOKENS) if data.is_streamed else None,
        tuple(url for pattern in data.url for url in _numbered(pattern)),
    )


def _numbered(pattern: str) -> list[str]:
    """`{08..10}` stands for 08, 09 and 10."""
    if not (found := re.search(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}", pattern)):
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= 16 * MAX_LIST_LENGTH:
        raise UserError(f"{found[0]} names no file, or over a million.", "Correct that range in the url.")
    return [pattern.replace(found[0], str(number).zfill(len(found[1])), 1) for number in numbers]


def plans_of(run_file: RunFile) -> list[Plan]:
    """None where each peer or the task brings the data."""
    if run_file.data.private or run_file.model.task:
        return []
    return [
        plan_of(name, data, run_file.resolve, data.dataset and run_file.folder_or_name(data.dataset))
        for name, data in (run_file.sources or {ONLY_SOURCE: run_file.data}).items()
    ]


def shared_held_out(run_file: RunFile) -> Source | None:
    """That of `[data]`, where it belongs to no one source."""
    data = run_file.data
    if not (data.held_out and (data.private or run_file.sources)):
        return None
    return source_of(data, tuple(map(run_file.resolve, data.held_out)), "test")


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
