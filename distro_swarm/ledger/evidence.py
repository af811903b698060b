"""What an auditor is told of other peers' work."""

from typing import NamedTuple

from ..protocol.codec import digest
from ..protocol.manifest import Manifest
from .deal import Hand

FIRST_AUDITED_SLOT = 21  # on the first weights, gradients change fast, and all batches give much the same


def assigned_basis(manifest: Manifest, author: bytes, slot: int) -> int | None:
    """A payload means nothing in another basis, so with this one it serves only its author.

    None where peers choose their own: without audits of payloads, and in a run of release 0.1.
    """
    if manifest.rules.audits and manifest.can_change and not manifest.stages:
        return digest(manifest.id + author + slot.to_bytes(8))[0]
    return None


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
