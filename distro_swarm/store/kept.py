"""The checkpoints that a home can give the weights of."""

from ..protocol.records import Checkpoint
from .blobs import BlobStore
from .log import Log


def kept_checkpoints(log: Log, blobs: BlobStore) -> list[Checkpoint]:
    """Those on the log's chain, and those that a bootstrap keeps from before its log starts. Oldest first."""
    held = [kept.checkpoint for kept in log.checkpoints() if kept.whole]
    past = (
        one for one in (log.root, *held) if one.round < log.root.round or log.round_of(one.seal) == one.round
    )
    return [one for one in sorted(dict.fromkeys(past), key=lambda one: one.round) if blobs.has(one.weights)]
