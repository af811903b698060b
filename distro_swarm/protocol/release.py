"""Releases, which name the rules of a run and the formats that a node can read."""

import re
from typing import NamedTuple

from .. import __version__
from .errors import TooOld


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"distro-swarm {self.major}.{self.minor}"

    @staticmethod
    def parse(text: str) -> "Release | None":
        found = re.fullmatch(r"distro-swarm ([0-9]{1,3})\.([0-9]{1,3})", text)
        return found and Release(int(found[1]), int(found[2]))

    def require(self) -> None:
        if self > THIS_RELEASE:
            raise TooOld(f"the run needs {self} or later, and this is {THIS_RELEASE}")


FIRST_RELEASE = Release(0, 1)
THIS_RELEASE = Release(*map(int, __version__.split(".")[:2]))
