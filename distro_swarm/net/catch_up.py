"""How a node catches up with its swarm: every state, and the one table of transitions between them.

Theory of operation
-------------------
Joining, restarting, healing a partition and repairing weights are one process. A node's place in it has
three parts, which move independently, since a node can lose its links during a download or jump during a
repair.

`Links` says whether the node can believe that its head is the swarm's. Until it can, it does not seal,
train or look for checkpoints, and does not leave the run on the word of its own chain.

`Chain` says how the head gets to the best chain. Usually the node pulls seals. If that chain is too far
ahead, or shares no seal with its own, it downloads a trusted checkpoint and pulls the seals after that.
Having jumped once, it finds no chain too far until it has drawn level, or a slow download would restart for
ever.

`Weights` says how the replica gets to the head. It loads its newest checkpoint and applies rounds. If it
stays far behind, it fetches a later checkpoint. If the other replicas outvote it, it starts again from a
checkpoint that they confirm, and replays up to the round at which it was outvoted. A bootstrap has no
replica. It works out each checkpoint from the last, and fetches one only if that fails or is too slow.

`ChainSync`, `Checkpoints`, `Scheduler` and `Archiver` fire a trigger when they see its cause, and read the
state to decide what to do. A trigger leaves a part alone if that part's state has no row for it.
"""

import logging
from enum import StrEnum
from typing import NamedTuple

_log = logging.getLogger(__name__)


class Links(StrEnum):
    ALONE = "alone"
    SYNCED = "synced"


class Chain(StrEnum):
    FOLLOWING = "following"
    JUMPING = "jumping"
    JUMPED = "jumped"
    JUMPING_AGAIN = "jumping again"


class Weights(StrEnum):
    ARCHIVING = "archiving"  # a bootstrap: it has no replica, and replays from checkpoint to checkpoint
    FETCHING = "fetching"  # a bootstrap that cannot replay, or not fast enough
    MISSING = "missing"
    LOADED = "loaded"
    BEHIND = "behind"
    DOUBTED = "doubted"
    REBUILDING = "rebuilding"
    REBUILDING_BEHIND = "rebuilding, behind"


class Trigger(StrEnum):
    HEARD = "no neighbour is delivering a chain far ahead of the head"
    WAITED = "no neighbour has answered within the run's patience"
    CUT_OFF = "the last link is gone"
    TRUSTED = "a better chain has a trusted checkpoint"
    DOWNLOADED = "the checkpoint's weights are on disk"
    GAVE_UP = "the download was given up"
    LEVEL = "no neighbour has a better chain"
    LOADED = "a checkpoint is loaded"
    UNLOADED = "the replica must start from another checkpoint"
    FAR = "the replica is far from the head"
    NEAR = "the replica is near the head"
    OUTVOTED = "the other replicas have different weights"
    REBUILT = "the replay has reached the doubted round"
    OUTRUN = "replaying failed, or is slower than the run"
    NO_SOURCE = "no newer checkpoint has been on its way within the run's patience"
    STORED = "a newer checkpoint is on disk"


TRANSITIONS: dict[tuple[StrEnum, Trigger], StrEnum] = {
    (Links.ALONE, Trigger.HEARD): Links.SYNCED,
    (Links.ALONE, Trigger.WAITED): Links.SYNCED,
    (Links.ALONE, Trigger.CUT_OFF): Links.ALONE,  # the wait starts again
    (Links.SYNCED, Trigger.CUT_OFF): Links.ALONE,  # more likely this node's fault than everyone else's
    (Chain.FOLLOWING, Trigger.TRUSTED): Chain.JUMPING,
    (Chain.JUMPING, Trigger.DOWNLOADED): Chain.JUMPED,
    (Chain.JUMPING, Trigger.GAVE_UP): Chain.FOLLOWING,
    (Chain.JUMPED, Trigger.LEVEL): Chain.FOLLOWING,
    (Chain.JUMPED, Trigger.TRUSTED): Chain.JUMPING_AGAIN,
    (Chain.JUMPING_AGAIN, Trigger.DOWNLOADED): Chain.JUMPED,
    (Chain.JUMPING_AGAIN, Trigger.GAVE_UP): Chain.JUMPED,
    (Chain.JUMPING_AGAIN, Trigger.LEVEL): Chain.JUMPING,
    (Weights.ARCHIVING, Trigger.OUTRUN): Weights.FETCHING,
    (Weights.FETCHING, Trigger.STORED): Weights.ARCHIVING,
    (Weights.FETCHING, Trigger.NO_SOURCE): Weights.ARCHIVING,
    (Weights.MISSING, Trigger.LOADED): Weights.LOADED,
    (Weights.LOADED, Trigger.FAR): Weights.BEHIND,
    (Weights.LOADED, Trigger.UNLOADED): Weights.MISSING,
    (Weights.LOADED, Trigger.OUTVOTED): Weights.DOUBTED,
    (Weights.BEHIND, Trigger.NEAR): Weights.LOADED,
    (Weights.BEHIND, Trigger.UNLOADED): Weights.MISSING,
    (Weights.BEHIND, Trigger.OUTVOTED): Weights.DOUBTED,
    (Weights.DOUBTED, Trigger.LOADED): Weights.REBUILDING,
    (Weights.REBUILDING, Trigger.FAR): Weights.REBUILDING_BEHIND,
    (Weights.REBUILDING, Trigger.UNLOADED): Weights.DOUBTED,
    (Weights.REBUILDING, Trigger.REBUILT): Weights.LOADED,
    (Weights.REBUILDING_BEHIND, Trigger.NEAR): Weights.REBUILDING,
    (Weights.REBUILDING_BEHIND, Trigger.UNLOADED): Weights.DOUBTED,
    (Weights.REBUILDING_BEHIND, Trigger.REBUILT): Weights.BEHIND,
}

JUMPING = frozenset({Chain.JUMPING, Chain.JUMPING_AGAIN})
JUMPED = frozenset({Chain.JUMPED, Chain.JUMPING_AGAIN})
BEHIND = frozenset({Weights.BEHIND, Weights.REBUILDING_BEHIND})
REBUILDING = frozenset({Weights.REBUILDING, Weights.REBUILDING_BEHIND})


class State(NamedTuple):
    links: Links
    chain: Chain
    weights: Weights


class CatchUp:
    def __init__(self, now: float, *, trains: bool) -> None:
        self.state = State(Links.ALONE, Chain.FOLLOWING, Weights.MISSING if trains else Weights.ARCHIVING)
        self._entered_at: dict[StrEnum, float] = dict.fromkeys(self.state, now)

    def fire(self, trigger: Trigger, now: float) -> None:
        for name, old in zip(State._fields, self.state, strict=True):
            if new := TRANSITIONS.get((old, trigger)):
                _log.info("%s: %s -> %s, because %s", name, old, new, trigger)
                self.state = self.state._replace(**{name: new})  # type: ignore[arg-type]
                self._entered_at[new] = now

    def seconds_in(self, part: StrEnum, now: float) -> float:
        return now - self._entered_at[part]
