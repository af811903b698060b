"""What sets one node apart from the others in its run."""

from dataclasses import dataclass

from ..protocol.address import Address
from ..protocol.admission import Pass
from ..protocol.limits import GIB, MIB


@dataclass(frozen=True)
class Config:
    trains: bool  # a bootstrap does not; it archives instead
    name: str = ""
    seeds: tuple[Address, ...] = ()
    admission: Pass | None = None
    stage: int = 0  # the only one that it holds, if any
    may_move: bool = False  # to whichever stage needs it
    tells_held_out: bool = True  # in its status
    hub: bool = False  # offers to stream every update to its neighbours
    log_bytes: int | None = None  # of history: the log is cut back to a checkpoint beyond this
    log_limit: int = 2**60  # the log never takes more bytes
    shard_bytes: int = 2 * GIB  # a trainer's cache
    mirror_bytes: int = 256 * MIB  # how much of it to fill unasked, so that data outlives the bootstrap
    archived_data_bytes: int = 2**60  # a bootstrap copies no more, whatever data the host adds
    leases: int = 4  # old checkpoints kept for neighbours that are still downloading them
    spare_checkpoints: int = 16  # for rollbacks: those that the log needs, and on a bootstrap older ones
    allowed_sources: tuple[str, ...] = ()  # folders on the web, from which it may fetch data
    undo_bytes: int = 512 * MIB  # one copy of the weights at least; with 0, undoing a round replays the log
    applies_while_training: bool = False  # the host has time to, while a GPU computes
