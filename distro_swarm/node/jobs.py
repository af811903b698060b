"""The slow work that the core hands to a model, one job at a time, and what comes back."""

from dataclasses import dataclass
from typing import NamedTuple

from ..ledger.chain import Block, counted_tokens
from ..protocol.manifest import Rules
from ..store.log import Log


class Share(NamedTuple):
    """One update's part in a round."""

    payload: bytes
    tokens: int
    staleness: int


def shares(block: Block, log: Log, rules: Rules) -> list[Share]:
    return [
        Share(log.payload(update), counted_tokens(update, rules), block.round - 1 - block.base_round(update))
        for update in block.updates
    ]


@dataclass(frozen=True)
class Load:
    weights: bytes


@dataclass(frozen=True)
class Apply:
    round: int
    shares: list[Share]
    undo_depth: int  # how many earlier weights to keep, counting those that this replaces


@dataclass(frozen=True)
class Rewind:
    rounds: int


@dataclass(frozen=True)
class Save:
    pass


@dataclass(frozen=True)
class Measure:
    pass


@dataclass(frozen=True)
class Train:
    sample_seed: bytes
    slot: int
    look_ahead: bool
    put_back: tuple[bytes, ...]  # payloads that never landed


Job = Load | Apply | Rewind | Save | Measure | Train


@dataclass(frozen=True)
class WrapUp:
    """Ends the running `Train` after its current micro-batch."""


@dataclass(frozen=True)
class Moved:
    state: bytes  # the weights' checksum after a `Load`, `Apply` or `Rewind`


@dataclass(frozen=True)
class Saved:
    weights: bytes


@dataclass(frozen=True)
class Measured:
    loss: float | None


@dataclass(frozen=True)
class Trained:
    payload: bytes
    tokens: int
    loss: float


@dataclass(frozen=True)
class Skipped:
    kind: str
    reason: str


@dataclass(frozen=True)
class Unreadable:
    blob: bytes
    is_invalid: bool = False  # it is whole, so fetching it again would not help


Outcome = Moved | Saved | Measured | Trained | Skipped | Unreadable
