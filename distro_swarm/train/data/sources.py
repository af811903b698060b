"""Where a user's data is, and which files that means."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...protocol.errors import UserError

Progress = Callable[[str, int, int | None], None]  # label, done, total

COMPRESSIONS = {".gz", ".zst", ".zstd", ".bz2", ".xz"}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv"}
TOKEN_SUFFIXES = {".npy", ".bin"}
_RECORD_SUFFIXES = {*JSON_SUFFIXES, *TABLE_SUFFIXES, *TOKEN_SUFFIXES, ".parquet"}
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

    def __str__(self) -> str:
        return self.dataset or ", ".join(map(str, self.paths[:3])) + ", ..." * (len(self.paths) > 3)

    def files(self) -> list[Path]:
        """Each file once, in an order that is the same on every machine."""
        found: dict[Path, Path] = {}
        for given in self.paths:
            matches = [given] if given.exists() else map(Path, sorted(glob.glob(str(given), recursive=True)))  # noqa: PTH207
            files = [file for path in matches for file in (_folder_files(path) if path.is_dir() else [path])]
            if not files:
                cause = (
                    f"{given} holds no files." if given.exists() else f"There is no file or folder {given}."
                )
                raise UserError(cause, "Correct the path to the data.")
            for file in files:
                found.setdefault(file.resolve(), file)
        return list(found.values())


def _folder_files(folder: Path) -> list[Path]:
    files = sorted(_walk(folder), key=lambda path: path.parts)
    if any(suffix_of(path) in _RECORD_SUFFIXES for path in files):
        return [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.")

    seen = set()
    for parent, subfolders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:  # a link back to a folder already walked
            subfolders.clear()
            continue
        seen.add(real)
        if "documents" in subfolders and "attributes" in subfolders:  # Dolma's annotations hold no text
            subfolders.remove("attributes")
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        yield from filter(Path.is_file, (Path(parent, name) for name in names if _is_visible(name)))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _LITTER
