"""The slow work that the core hands to a model, one job at a time, and what comes back."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..audit.examiner import Cases, Verdicts
from ..ledger.chain import Block, extend
from ..ledger.credit import Credits
from ..ledger.deal import Hand
from ..ledger.evidence import Evidence
from ..ledger.standing import last_round
from ..optim.contribution import Contribution
from ..protocol.data import Deal
from ..protocol.manifest import Rules
from ..protocol.standing import Finding, Standing
from ..store.log import Log, StoredPayload


@dataclass(frozen=True)
class Position:
    """Where the weights are. The block is the replica's own: the ledger may have let go of that round."""

    block: Block
    state: bytes
    checkpoint: bytes | None  # the newest at or before it; None while one is due
    credits: Credits
    deal: Deal
    stage_states: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Load:
    weights: bytes


@dataclass(frozen=True)
class StoredShares:
    """A round's contributions. Whoever iterates reads and checks them, and may get `LogDamaged`."""

    parts: list[tuple[StoredPayload, int, int]]  # with the tokens and the staleness

    def __iter__(self) -> Iterator[Contribution]:
        return (Contribution(stored.read(), tokens, staleness) for stored, tokens, staleness in self.parts)


@dataclass(frozen=True)
class Apply:
    round: int
    shares: Iterable[Contribution]
    undo_depth: int  # how many earlier weights to keep, counting those that this replaces
    rounds: int  # the length of the run, which sets the step size
    standing: Standing = field(default_factory=Standing)  # with the host's changes to the step


def next_round(before: Block, log: Log, rules: Rules, undo_depth: int) -> tuple[Block, Apply]:
    """The log's round after `before`, and the job that applies it. Raises `FormatError` if it is invalid.

    If the block has a rollback, load its weights in place of the job.
    """
    block = extend(before, *log.read(before.round + 1), rules)
    block.forget_beyond(rules.staleness + 1 + undo_depth)
    parts = [
        (log.payload(update), block.step_tokens(update, rules), before.round - block.computed_at(update))
        for update in filter(block.applies, block.updates)
    ]
    rounds = last_round(before.standing, rules)
    return block, Apply(block.round, StoredShares(parts), undo_depth, rounds, block.standing)


@dataclass(frozen=True)
class Rewind:
    rounds: int


@dataclass(frozen=True)
class Save:
    pass


@dataclass(frozen=True)
class Measure:
    standing: Standing = field(default_factory=Standing)


@dataclass(frozen=True)
class Train:
    sample_seed: bytes
    slot: int
    put_back: tuple[bytes, ...]  # payloads that never landed
    landed: tuple[Evidence, ...] = ()  # since the last one, in a run with audits
    barred: frozenset[bytes] = frozenset()
    me: bytes = b""
    payload_bytes: int | None = None  # by default, a whole payload
    standing: Standing = field(default_factory=Standing)
    hand: Hand | None = None
    cases: Cases = field(default_factory=Cases)
    accused: frozenset[bytes] = frozenset()  # by other peers
    is_trial: bool = False  # an applicant's
    basis: int | None = None  # by default, the compressor's own choice


Job = Load | Apply | Rewind | Save | Measure | Train


@dataclass(frozen=True)
class WrapUp:
    """Ends the running `Train` after its current micro-batch."""


@dataclass(frozen=True)
class Moved:
    state: bytes  # the weights' checksum after a `Load`, `Apply` or `Rewind`
    shares: Sequence[Contribution] = field(default=(), compare=False, repr=False)  # that an `Apply` read
    stage_states: tuple[bytes, ...] = ()  # from a whole model that has stages


@dataclass(frozen=True)
class NotApplied:
    """A payload could not be read, and the weights are as they were. The log may have let go of the round."""

    reason: str


@dataclass(frozen=True)
class Saved:
    weights: bytes


@dataclass(frozen=True)
class Measured:
    loss: float | None
    sources: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Trained:
    payload: bytes
    tokens: int
    loss: float
    findings: tuple[Finding, ...] = ()
    samples: int = 0
    receipt: bytes = b""
    verdicts: Verdicts = field(default_factory=Verdicts)
    stamp: int = 0  # after a trial
    buffers: bytes = b""


@dataclass(frozen=True)
class Skipped:
    kind: str
    reason: str


@dataclass(frozen=True)
class Unreadable:
    blob: bytes
    is_invalid: bool = False  # it is whole, so fetching it again would not help


Outcome = Moved | NotApplied | Saved | Measured | Trained | Skipped | Unreadable
