"""What a node says about itself. It is signed, but nobody checks that it is true."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from .changes import Evaluation, Successor
from .codec import Count, Hash, Key
from .data import SourceName
from .identity import NOBODY, Signature, Signed
from .limits import MAX_SOURCES
from .manifest import Name
from .release import Release
from .stages import StageNumber
from .standing import Round

LINK_PREFIX_BYTES = 6

Activity = Literal[
    "serving", "downloading", "catching up", "training", "waiting", "paused", "finished", "left"
]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Loss = Annotated[float, Meta(ge=-1e30, le=1e30)]


class Status(Signed, frozen=True, tag="status/1"):
    run: Hash
    sequence: tuple[Count, Count]  # its contact's, then a count within this start
    name: Name
    role: Literal["trainer", "bootstrap"]
    device: Name
    activity: Activity
    round: Round  # where its weights are; for a bootstrap, its log
    seal: Hash
    state: Hash | None  # the weights' checksum there
    tokens_per_second: Amount
    sent: Count  # bytes since it started
    received: Count
    joules: Amount | None  # what its GPU has used since then
    held_out: tuple[Round, float] | None  # its latest measurement
    links: Annotated[bytes, Meta(max_length=32 * LINK_PREFIX_BYTES)]  # the start of each neighbour's key
    rounds: Round = 0  # the run's last, as its chain has it

    # Of its recent time: waiting for updates that were on their way. None until it has trained for a while.
    network_wait: Annotated[float, Meta(ge=0, le=1)] | None = None
    author: Key = NOBODY
    signature: Signature = b""
    # Each source's held-out loss, in the round of `held_out`.
    by_source: Annotated[
        tuple[tuple[SourceName, Loss], ...], Meta(max_length=MAX_SOURCES), Release(0, 2)
    ] = ()
    evaluation: Annotated[Evaluation | None, Release(0, 2)] = None  # an evaluator's latest
    successor: Annotated[Successor | None, Release(0, 2)] = None  # as its host's latest order names it
    stage: Annotated[StageNumber, Release(0, 2)] = 0
    stage_speed: Annotated[Amount, Release(0, 2)] = 0.0  # tokens for each second that it works
    may_move: Annotated[bool, Release(0, 2)] = False  # to another stage

    def __post_init__(self) -> None:
        if self.held_out and not math.isfinite(self.held_out[1]):
            raise ValueError("the held-out loss is not finite")
