"""The records of a run that admits by work, and of receipts. docs/open-runs.md has the rules."""

import hashlib
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from .changes import Round
from .codec import Count, Hash, Key, Struct
from .identity import NOBODY, Signature, Signed
from .limits import MAX_RECEIPT_SAMPLES

SAMPLE_BYTES = 64  # of a receipt: the signs of 512 values that only a backward pass gives
BLANK = bytes(SAMPLE_BYTES)  # for a sample that its author does not claim

Receipt = Annotated[bytes, Meta(max_length=MAX_RECEIPT_SAMPLES * SAMPLE_BYTES)]


def receipt_for(receipt: bytes, sample: int) -> bytes:
    return receipt[sample * SAMPLE_BYTES : (sample + 1) * SAMPLE_BYTES]


def claimed_samples(receipt: bytes) -> list[int]:
    return [at for at in range(len(receipt) // SAMPLE_BYTES) if receipt_for(receipt, at) != BLANK]


@lru_cache(maxsize=4_096)
def stamp_level(run: bytes, author: bytes, stamp: int) -> int:
    """It takes about 2 to the power of this many tries to find. scrypt gives a GPU little advantage."""
    hashed = hashlib.scrypt(author + stamp.to_bytes(8), salt=run, n=512, r=8, p=1, dklen=8)
    return 64 - int.from_bytes(hashed).bit_length()


class Trial(Signed, frozen=True, tag="trial/1"):
    """An applicant's batch. It has no payload, and never enters the log."""

    run: Hash
    base: Hash
    slot: Round
    tokens: Count
    receipt: Receipt
    stamp: Count
    level: Count  # the stamp's, which is its place in the queue. Were it not stated, a guess would be free
    author: Key = NOBODY
    signature: Signature = b""


class Vouch(Struct, frozen=True):
    applicant: Key
    tokens: Count  # in the trials that were examined


class Approval(Struct, frozen=True):
    member: Key
    vouch: Vouch
    round: Round


class Member(Struct, frozen=True):
    key: Key
    weight: Count  # its counted tokens, which fade
    admitted: Round
    last_round: Round  # with an update of its own
    allowance: Count = 0  # the most that each of those counted for
