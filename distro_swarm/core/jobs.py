"""The slow work that the core hands to a model, one job at a time, and what comes back."""

from dataclasses import dataclass
from typing import NamedTuple

from ..ledger.chain import Block, counted_tokens
from ..ledger.credit import Credits
from ..protocol.manifest import Rules
from ..protocol.records import Update
from ..protocol.standing import Evidence, Finding
from ..store.log import Log


@dataclass
class Position:
    """Where the weights are. The block is the replica's own: the ledger may have let go of that round."""

    block: Block
    state: bytes
    checkpoint: bytes | None  # the newest at or before it; None while one is due
    credits: Credits


class Share(NamedTuple):
    """One update's part in a round."""

    payload: bytes
    tokens: int
    staleness: int


def _staleness(block: Block, update: Update) -> int:
    base = block.base_round(update)
    return block.round - 1 - (max(0, update.slot - 2) if base is None else base)


def shares(block: Block, log: Log, rules: Rules) -> list[Share]:
    return [
        Share(log.payload(one), counted_tokens(one, rules), _staleness(block, one)) for one in block.updates
    ]


@dataclass(frozen=True)
class Load:
    weights: bytes


@dataclass(frozen=True)
class Apply:
    round: int
    shares: list[Share]
    undo_depth: int  # how many earlier weights to keep, counting those that this replaces
    rounds: int  # the length of the run, which sets the step size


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
    put_back: tuple[bytes, ...]  # payloads that never landed
    landed: tuple[Evidence, ...] = ()  # since the last one, in a run with audits
    barred: frozenset[bytes] = frozenset()
    me: bytes = b""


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
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Skipped:
    kind: str
    reason: str


@dataclass(frozen=True)
class Unreadable:
    blob: bytes
    is_invalid: bool = False  # it is whole, so fetching it again would not help


Outcome = Moved | Saved | Measured | Trained | Skipped | Unreadable
