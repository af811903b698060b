"""What an auditor is told of other peers' work."""

from typing import NamedTuple

from .deal import Hand

FIRST_AUDITED_SLOT = 21  # on the first weights, gradients change fast, and all batches give much the same


class Evidence(NamedTuple):
    """An update that has landed."""

    author: bytes
    slot: int
    tokens: int
    payload: bytes
    arrived: float  # by the auditor's clock
    hand: Hand | None = None  # in a run that deals its samples


class Claim(NamedTuple):
    """A batch whose receipt can be checked: an update that has landed, or an applicant's trial."""

    author: bytes
    seed: bytes  # of its samples, with the next two
    slot: int
    hand: Hand | None
    tokens: int
    receipt: bytes
