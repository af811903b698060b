"""Which stage a peer should hold. Every peer works out the same move, so only one of them makes it."""

from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

LEAST_GAIN = 1.08  # a move costs a download


class Holder(NamedTuple):
    stage: int
    speed: float  # tokens a second; 0 if it has yet to measure that
    may_move: bool = True
    is_ready: bool = True  # it has its weights


def speeds_of(holders: Mapping[bytes, Holder]) -> dict[bytes, float]:
    """A speed that is unknown counts as the usual one. They are the peers' own word, so they are bounded."""
    usual = median([one.speed for one in holders.values() if one.speed] or [1.0])
    return {key: min(max(one.speed or usual, usual / 64), 64 * usual) for key, one in holders.items()}


def stage_speeds(holders: Mapping[bytes, Holder], stages: int) -> list[float]:
    """The first stage's first. The slowest sets the pace of all."""
    totals = [0.0] * stages
    for key, speed in sorted(speeds_of(holders).items()):
        totals[holders[key].stage - 1] += speed
    return totals


def first_stage(holders: Mapping[bytes, Holder], stages: int, me: bytes) -> int:
    """The slowest. A tie goes by the key, so that peers who join together spread out."""
    totals = stage_speeds(holders, stages)
    slowest = [stage for stage, total in enumerate(totals, 1) if total == min(totals)]
    return slowest[int.from_bytes(me[:8]) % len(slowest)]


def best_move(holders: Mapping[bytes, Holder], stages: int) -> tuple[bytes, int] | None:
    """The peer whose move to the slowest stage helps most. No stage loses its last copy of the weights."""
    totals, speeds = stage_speeds(holders, stages), speeds_of(holders)
    slowest = min(totals)
    target = totals.index(slowest) + 1
    moves = [
        (min(slowest + speeds[key], totals[one.stage - 1] - speeds[key]), key)
        for key, one in holders.items()
        if one.may_move
        and one.stage != target
        and any(other.stage == one.stage and other.is_ready for at, other in holders.items() if at != key)
    ]
    gain, mover = max(moves, default=(0.0, b""))
    return (mover, target) if gain > LEAST_GAIN * slowest else None


class Balancer:
    """Moves this peer once the same move has been the best for a while, since statuses lag."""

    def __init__(self, me: bytes, stages: int) -> None:
        self._me, self._stages = me, stages
        self._plan: tuple[int, float] | None = None  # a stage, and since when

    def advance(self, holders: Mapping[bytes, Holder], wait: float, now: float) -> int | None:
        mover, target = best_move(holders, self._stages) or (b"", 0)
        if mover != self._me:
            self._plan = None
        elif not self._plan or self._plan[0] != target:
            self._plan = target, now
        return target if self._plan and now - self._plan[1] >= wait else None
