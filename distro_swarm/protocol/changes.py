"""What a host can change in a running run."""

from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta

from .codec import Count, Hash, Key, Struct
from .data import SourceName, Weight
from .limits import (
    MAX_ADDRESS_CHARS,
    MAX_PAYLOAD_BYTES,
    MAX_ROUNDS,
    MAX_SAMPLE_BYTES,
    MAX_SOURCES,
    MAX_STAGES,
    MAX_UPDATES_PER_SEAL,
)

MAX_WARMUP_ROUNDS = 2_000
MAX_CURVE_POINTS = 256

Round = Annotated[int, Meta(ge=0, le=MAX_ROUNDS)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Share = Annotated[float, Meta(ge=0, le=1)]
Curve = Annotated[tuple[tuple[Round, Share], ...], Meta(max_length=MAX_CURVE_POINTS)]  # joined by lines
Shape = Literal["default", "constant", "decay"]


class Settings(Struct, frozen=True):
    """None leaves a setting as it was."""

    lr: Annotated[float, Meta(gt=0, le=1)] | None = None
    weight_decay: Share | None = None
    payload_bytes: Annotated[int, Meta(ge=1, le=MAX_PAYLOAD_BYTES)] | None = None
    round_seconds: Seconds | None = None
    grace_seconds: Seconds | None = None
    patience_seconds: Seconds | None = None
    token_cap: Annotated[int, Meta(ge=1, le=2**40)] | None = None
    batch_tokens: Annotated[int, Meta(ge=0, le=2**48)] | None = None
    checkpoint_every: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    round_payloads: Annotated[int, Meta(ge=0, le=MAX_UPDATES_PER_SEAL)] | None = None
    evaluator: Key | None = None  # the node whose scores and samples dashboards show
    weights: Annotated[tuple[tuple[SourceName, Weight], ...], Meta(max_length=MAX_SOURCES)] = ()
    is_closed: bool | None = None  # to applicants, in a run that admits by work


def usual_warmup(rounds: int) -> int:
    return min(max(rounds // 20, 1), MAX_WARMUP_ROUNDS)


def _on_curve(curve: Curve, round_: int) -> Fraction:
    for (start, first), (end, last) in pairwise(curve):
        if start <= round_ < end:
            return Fraction(first) + (Fraction(last) - Fraction(first)) * Fraction(
                round_ - start, end - start
            )
    return Fraction(curve[-1 if round_ >= curve[0][0] else 0][1])


class Schedule(Struct, frozen=True):
    """The share of `lr` that each round takes, from the round `since` on."""

    shape: Shape = "default"
    since: Round = 0
    share: Share = 0.0  # in that round
    warmup: Round = 0  # rounds from there to the whole rate; 0 is the usual number
    curve: Curve = ()  # from a script's scheduler; it overrules the rest

    def share_at(self, round_: int, rounds: int) -> Fraction:
        """By default a warm-up, a plateau, then a line down over the last half."""
        round_, share = min(max(round_, 1), rounds), Fraction(self.share)
        if self.curve:
            return _on_curve(self.curve, round_)
        left, usual = rounds + 1 - round_, usual_warmup(rounds)
        if self.shape == "decay":
            return share * Fraction(left, max(rounds + 1 - self.since, left))
        rise = share + (1 - share) * Fraction(max(round_ - self.since, 0), self.warmup or usual)
        fall = Fraction(1) if self.shape == "constant" else Fraction(2 * left, rounds + 1 - usual)
        return min(rise, Fraction(1), fall)


class Reschedule(Struct, frozen=True):
    """Starts the schedule again from the present rate, so that the rate does not jump."""

    shape: Shape | None = None
    warmup: Round = 0
    factor: Share = 1.0  # of the present share, from which the warm-up starts
    curve: Curve = ()


class Rollback(Struct, frozen=True):
    round: Round
    seal: Hash
    weights: Hash  # blob
    stages: Annotated[tuple[Hash, ...], Meta(max_length=MAX_STAGES)] = ()  # each one's blob

    def weights_of(self, stage: int) -> bytes:
        return self.stages[stage - 1] if 0 < stage <= len(self.stages) else self.weights


class Successor(Struct, frozen=True):
    run: Hash
    address: Annotated[str, Meta(max_length=MAX_ADDRESS_CHARS)]


class Evaluation(Struct, frozen=True):
    """What an evaluator measured at a checkpoint. It is small enough for a message of many statuses."""

    round: Count
    scores: Annotated[
        tuple[
            tuple[Annotated[str, Meta(pattern=r"\A[ -~]{1,64}\Z")], Annotated[float, Meta(ge=-1e9, le=1e9)]],
            ...,
        ],
        Meta(max_length=24),
    ]
    samples: Annotated[
        tuple[Annotated[bytes, Meta(max_length=MAX_SAMPLE_BYTES)], ...], Meta(max_length=8)
    ]  # UTF-8
