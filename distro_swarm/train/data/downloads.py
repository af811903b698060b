"""Tells what a failed download leaves behind from the file that it stands for."""

import re
from pathlib import Path

from ...protocol.errors import UserError
from ...protocol.limits import KIB

CUT_SHORT = "If it was cut short, download or write it again."
_UNFINISHED = {".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2", ".!qb"}
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def check_download(path: Path, *, may_be_html: bool = False) -> None:
    if path.suffix.lower() in _UNFINISHED:
        raise UserError(
            f"{path} is an unfinished download, by its name.", "Let it finish, remove it, or rename it."
        )
    if path.is_symlink() and not path.exists():
        raise UserError(
            f"{path} is a link to a file that is not there.", "Finish the download, or remove the link."
        )
    try:
        with path.open("rb") as file:
            head = file.read(KIB).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise unreadable(path, error) from None
    if head.startswith(b"version https://git-lfs") and b"oid " in head:
        raise UserError(
            f"{path} is a Git LFS pointer: the file itself was not downloaded.",
            "Install Git LFS, and run `git lfs pull` in that folder.",
        )
    if head.startswith(b"/annex/objects/"):
        raise UserError(
            f"{path} is a git-annex pointer: the file itself was not downloaded.",
            "Run `git annex get` in that folder.",
        )
    if not may_be_html and _WEB_PAGE.match(head):
        raise UserError(
            f"{path} is a web page, which a failed download leaves in place of the file.",
            "Download it again from its direct link, signed in if it needs that.",
        )


def unreadable(path: Path, error: BaseException) -> UserError:
    reason = getattr(error, "strerror", None) or error
    remedy = "Check its permissions." if isinstance(error, PermissionError) else CUT_SHORT
    return UserError(f"Cannot read {path}: {reason}.", remedy)
