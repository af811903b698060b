"""Turns a full, read-only or damaged home into a message that names the file and the remedy."""

import errno
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..protocol.errors import UserError
from ..protocol.limits import MIB
from .log import LogDamaged

NEARLY_FULL_BYTES = 16 * MIB
_NO_ROOM = ("ENOSPC", "EDQUOT", "SQLITE_FULL")
_FAILING = ("EIO", "EFBIG")
_NO_ACCESS = ("EACCES", "EPERM", "EROFS", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")
_RESUME = "run the same command again; it resumes where it stopped."


@contextmanager
def explaining_disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except LogDamaged as error:
        raise _damaged_log(folder, error) from None
    except sqlite3.DatabaseError as error:
        code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        raise _explain_log(folder, code, error) from None
    except OSError as error:
        name = error.filename2 or error.filename
        path = Path(name) if isinstance(name, str | Path) else None
        code = errno.errorcode.get(error.errno or 0, "")
        if path is None and code not in (*_NO_ROOM, *_FAILING, *_NO_ACCESS):
            raise
        raise _explain(folder, path, code, error.strerror) from None


def _damaged_log(folder: Path, error: Exception) -> UserError:
    return UserError(
        f"The log in {folder} is damaged ({error!s:.200}).",
        "Move log.db* out of that folder and run the same command again. The node keeps its keys and its "
        "weights, goes on from its newest checkpoint, and fetches later rounds from any node that has them.",
    )


def _explain_log(folder: Path, code: str, error: sqlite3.DatabaseError) -> UserError:
    if code in ("SQLITE_BUSY", "SQLITE_LOCKED"):
        return UserError(f"Another program has locked {folder / 'log.db'}.", f"Close it, and {_RESUME}")
    log = folder / "log.db*"
    if misplaced := next(filter(Path.is_dir, folder.glob(log.name)), None):
        log, code = misplaced, "EISDIR"
    elif code == "SQLITE_IOERR":  # SQLite does not say which error it met
        code = "ENOSPC" if shutil.disk_usage(folder).free < NEARLY_FULL_BYTES else "EIO"
    elif code not in (*_NO_ROOM, *_NO_ACCESS):
        return _damaged_log(folder, error)
    return _explain(folder, log, code, str(error))


def _explain(folder: Path, path: Path | None, code: str, reason: str | None) -> UserError:
    if code in _NO_ROOM:
        return UserError(
            f"Writing to {folder} failed because its disk is full ({reason}).",
            f"Free some space and {_RESUME}",
        )
    if code in _FAILING:
        return UserError(
            f"The disk refused to read or write {path or folder} ({reason}).",
            f"Check the disk and its limits, or move the home folder to another; then {_RESUME}",
        )
    path = path or folder
    if code in ("ENOTDIR", "EEXIST"):
        file = next((one for one in (path, *path.parents) if one.exists() or one.is_symlink()), path)
        if folder in file.parents:
            return UserError(f"{file} should be a folder, and is not.", f"Move it away and {_RESUME}")
        return UserError(f"{file} is not a folder.", "Pass --home with a folder that you can write to.")
    if code == "EISDIR":
        return UserError(f"{path} is a folder, and should be a file.", f"Move it away and {_RESUME}")
    if code not in _NO_ACCESS:
        return UserError(f"Cannot use {path} ({reason}).", f"Put that right and {_RESUME}")
    if folder not in (path, *path.parents) and path not in folder.parents:
        return UserError(f"Cannot use {path} ({reason}).", "Give this user access to it.")
    return UserError(
        f"Cannot read or write {path} ({reason}).",
        f"Let this user read and write everything in {folder}, and close programs that have its files open. "
        "Or copy that folder to a place that you can write to, and pass --home.",
    )
