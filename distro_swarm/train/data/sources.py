"""Where a user's data is, and which files that means."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...protocol.errors import UserError
from .downloads import check_download, unreadable

Progress = Callable[[str, int, int | None], None]  # label, done, total
Noter = Callable[[str, Path], None]

COMPRESSIONS = {".gz", ".zst", ".zstd", ".bz2", ".xz"}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv"}
TOKEN_SUFFIXES = {".npy", ".bin"}
ARROW_SUFFIXES = {".parquet", ".arrow"}
RECORD_SUFFIXES = {*JSON_SUFFIXES, *TABLE_SUFFIXES, *TOKEN_SUFFIXES, *ARROW_SUFFIXES}
NOT_TEXT = "Files left out because they are not text"
PAST_LIMIT = "Sources whose records past the limit are not read"
_DESCRIPTIONS = "Files and folders left out because they only describe the data"
_SAVED = ("state.json", "dataset_info.json")
_FOR_TESTING = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*\D)\d+-of-(\d+)")
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


def no_progress(label: str, done: int, total: int | None) -> None:
    pass


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@dataclass(frozen=True)
class Source:
    """Files, folders and patterns, or else one Hugging Face data set."""

    paths: tuple[Path, ...] = ()
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    column: str | None = None
    encoding: str | None = None
    token_type: str | None = None
    prompt_column: str | None = None
    limit: int | None = None  # of records
    file: int | None = None  # only this one of a data set's

    def __str__(self) -> str:
        return self.dataset or ", ".join(map(str, self.paths[:3])) + ", ..." * (len(self.paths) > 3)

    def files(self, note: Noter = lambda what, place: None) -> list[Path]:
        """Each file once, in an order that is the same on every machine. `note` hears of the others."""
        found: dict[Path, Path] = {}
        for given in self.paths:
            matches = [given] if given.exists() else map(Path, sorted(glob.glob(str(given), recursive=True)))  # noqa: PTH207
            files = [
                file
                for path in matches
                for file in (_folder_files(path, self.split, note) if path.is_dir() else [path])
            ]
            if not files:
                cause = (
                    f"{given} holds no files." if given.exists() else f"There is no file or folder {given}."
                )
                raise UserError(cause, "Correct the path to the data.")
            for file in files:
                if not file.exists():
                    check_download(file)
                found.setdefault(file.resolve(), file)
        return list(found.values())


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it, for one split or for several."""
    return (folder / "dataset_dict.json").is_file() or all((folder / name).is_file() for name in _SAVED)


def _folder_files(folder: Path, split: str, note: Noter) -> list[Path]:
    files = sorted(_walk(folder, split, note), key=lambda path: path.parts)
    if not any(suffix_of(path) in RECORD_SUFFIXES for path in files):
        return files
    data = []
    for path in files:
        if _ABOUT_THE_DATA.fullmatch(path.name):
            note(_DESCRIPTIONS, path)
        else:
            data.append(path)
    _note_doubts([path for path in data if suffix_of(path) in RECORD_SUFFIXES], folder, note)
    return data


def _note_doubts(tables: list[Path], folder: Path, note: Noter) -> None:
    for_testing = [path for path in tables if _FOR_TESTING.search(path.relative_to(folder).as_posix())]
    for path in for_testing if len(for_testing) < len(tables) else ():
        note("Files named as test or validation data, and read with the rest", path)
    series: dict[tuple[str, int], list[Path]] = {}
    for path in tables:
        if numbered := _NUMBERED.match(str(path)):
            series.setdefault((numbered[1], int(numbered[2])), []).append(path)
    for (_, promised), members in series.items():
        if len(members) < promised:
            note("Incomplete numbered series of files, as an unfinished download leaves", members[0])


def _walk(folder: Path, split: str, note: Noter) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error)

    seen = set()
    for where, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(where)
        if parent.resolve() in seen:  # a link back to a folder already walked
            subfolders.clear()
            continue
        seen.add(parent.resolve())
        wanted = _saved_parts(parent, split) if is_saved_dataset(parent) else None
        kept = set()
        for name in sorted([*subfolders, *names]):
            if name.startswith((".", "~$")) or name.lower() in _LITTER:
                note("Files and folders left out as hidden or made by the system", parent / name)
            elif name == "attributes" and {"documents", name} <= set(subfolders):  # Dolma's annotations
                note(_DESCRIPTIONS, parent / name)
            elif wanted is None or name in wanted:
                kept.add(name)
            elif name not in (*_SAVED, "dataset_dict.json"):
                note("Other splits and caches of a saved data set left out", parent / name)
        subfolders[:] = sorted(kept.intersection(subfolders))
        for path in (parent / name for name in names if name in kept):
            if path.is_file() or not path.exists():
                yield path
            else:
                note(NOT_TEXT, path)


def _saved_parts(folder: Path, split: str) -> list[str] | None:
    """The files, or the one folder, that hold the rows. None if it only looks like a saved data set."""
    if (folder / "dataset_dict.json").is_file():
        if not (folder / split).is_dir():
            raise UserError(f"{folder} has no split {split!r}.", "Name the folder of one of its splits.")
        return [split]
    try:
        names = [
            str(part["filename"]) for part in json.loads((folder / _SAVED[0]).read_bytes())["_data_files"]
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    for name in names:
        if not (folder / name).exists():
            raise UserError(f"{folder / name} is missing from its data set.", "Copy or download it again.")
    return names
