"""What an auditor is told of other peers' work."""

from typing import NamedTuple

from .deal import Hand


class Evidence(NamedTuple):
    """An update that has landed."""

    author: bytes
    slot: int
    tokens: int
    payload: bytes
    arrived: float  # by the auditor's clock
    hand: Hand | None = None  # in a run that deals its samples
