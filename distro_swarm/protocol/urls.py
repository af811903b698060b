"""Which addresses on the web a node's user has allowed it to open."""

from collections.abc import Iterable
from urllib.parse import unquote


def origin_of(url: str) -> str:
    """Its folder, which is what a user would allow."""
    return url.partition("?")[0].rpartition("/")[0] + "/"


def is_allowed(url: str, folders: Iterable[str]) -> bool:
    """By whole path segments, so that neither a longer host name nor `..` leads anywhere else."""
    path = unquote(url.partition("?")[0]).replace("\\", "/")
    is_plain = not any(segment.startswith("..") for segment in path.split("/"))
    return is_plain and any(url.startswith(folder.rstrip("/") + "/") for folder in folders)
