"""Slow work on the home folder, which needs no model and runs beside the jobs, and what comes back."""

from dataclasses import dataclass

from ..protocol.data import Shard
from .jobs import Apply


@dataclass(frozen=True)
class Sync:
    """Makes the log last through a power cut."""


@dataclass(frozen=True)
class Replay:
    """Stores the weights that these rounds make of a checkpoint's."""

    weights: bytes
    rounds: tuple[Apply, ...]
    is_for_rollback: bool = False
    stage: int = 0


@dataclass(frozen=True)
class Recreate:
    """Stores those chunks of a blob that its origin gives. The blob's index is on disk."""

    blob: bytes


@dataclass(frozen=True)
class GetShard:
    """Stores a shard from a file on the web, if it has the right hash."""

    shard: Shard
    url: str


Chore = Sync | Replay | Recreate | GetShard


@dataclass(frozen=True)
class Synced:
    pass


@dataclass(frozen=True)
class Replayed:
    weights: bytes | None
    problem: str = ""  # why there are none
    is_for_rollback: bool = False


@dataclass(frozen=True)
class Recreated:
    blob: bytes


@dataclass(frozen=True)
class GotShard:
    blob: bytes
    problem: str = ""


Result = Synced | Replayed | Recreated | GotShard
