"""Keeps the log within its share of the disk, and says where to cut it.

The capacity is a number of updates with whole payloads, and `Gossip` fetches none beyond it. So that there is
always a way on, a quarter is enough for each of these: the updates that wait for a seal, the round that is
being fetched, the rounds since the newest checkpoint, and that checkpoint's own round.
"""

from collections.abc import Sequence

from ...ledger.chain import Block
from ...net.context import Context
from ...protocol.limits import GIB, MIB
from ...protocol.manifest import Manifest
from ...protocol.records import Checkpoint
from ...store.log import stored_bytes
from ..config import Config

KEPT_ROUNDS = 4  # so that a short reorganisation needs no checkpoint
LEAST_PASS_BYTES = 64 * MIB


def history_bytes(weight_bytes: int, *, trains: bool) -> int:
    """A joiner needs the rounds that pass while it downloads a checkpoint, and those before them."""
    return max(GIB, 3 * weight_bytes) if trains else max(16 * GIB, 8 * weight_bytes)


def pass_payloads(manifest: Manifest) -> int:
    """How many to replay in one pass, which holds an index of each, at a twentieth of its size."""
    return max(4 * manifest.parameters, LEAST_PASS_BYTES) // manifest.payload_bytes


def capacity_of(manifest: Manifest, config: Config) -> int:
    return config.log_limit // stored_bytes(manifest.payload_bytes)


class LogBudget:
    def __init__(self, context: Context, config: Config) -> None:
        manifest, self._whole = context.manifest, context.manifest.payload_bytes
        self._log, self._ledger, self._neighbours = context.log, context.ledger, context.neighbours
        self._capacity = capacity_of(manifest, config)
        self.history_bytes = config.log_bytes or history_bytes(
            4 * manifest.parameters_in(config.stage), trains=config.trains
        )
        self._history = self.history_bytes // stored_bytes(manifest.payload_bytes)

    @property
    def _held(self) -> int:
        root = self._log.root
        on_chain = self._ledger.head.totals.updates - root.totals.updates + len(root.recent[-1].claims)
        return self._log.in_whole_updates(on_chain + len(self._ledger.pool.pending), self._whole)

    @property
    def is_short(self) -> bool:
        return self._held > self._capacity // 2

    def wants_checkpoint(self, block: Block, newest: Checkpoint) -> bool:
        """Whether to write one that the rules do not ask for, only to cut the log there."""
        since = self._log.in_whole_updates(block.totals.updates - newest.totals.updates, self._whole)
        return since >= self._capacity // 4 and self.is_short

    def new_root(self, usable: Sequence[Checkpoint], leased: Sequence[Checkpoint]) -> Checkpoint | None:
        """Neighbours that are catching up are waited for, but they must not be able to fill this disk."""
        held, last = self._held, self._ledger.head.round
        if held <= min(self._history, self._capacity // 2):
            return None
        if held <= 3 * self._capacity // 4:
            last -= KEPT_ROUNDS
            usable = usable if self.is_short else usable[:-1]
            if held <= 2 * self._history:
                heads = (self._log.round_of(head.tip) for _, head in self._neighbours.heads())
                last = min([last, *(one.round for one in leased), *(at for at in heads if at is not None)])
        return next((one for one in reversed(usable) if self._log.root.round < one.round <= last), None)
