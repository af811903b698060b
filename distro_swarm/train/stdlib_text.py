"""Text that every machine has: the source of Python's standard library."""

import os
import sysconfig
from pathlib import Path

# Installed packages differ between machines; test suites and generated tables are poor text.
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_GENERATED_PREFIXES = ("_sysconfigdata", "config-", "__pycache__", "__phello__")


def stdlib_files() -> list[Path]:
    """The standard library's hand-written UTF-8 `.py` files, sorted."""
    found: list[Path] = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = filter(_is_wanted, subfolders)
        found += [Path(folder, name) for name in names if name.endswith(".py") and _is_wanted(name)]
    return sorted(filter(_is_text, found))


def _is_wanted(name: str) -> bool:
    return name not in _SKIPPED_FOLDERS and not name.startswith(_GENERATED_PREFIXES)


def _is_text(path: Path) -> bool:
    try:
        return bool(path.read_text(encoding="utf-8").strip())
    except (OSError, UnicodeDecodeError):
        return False
