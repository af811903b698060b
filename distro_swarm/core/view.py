"""What a node's core shows of itself."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from ..ledger.chain import Block
from ..ledger.changes import in_force
from ..net.catch_up import State
from ..net.statuses import Sighting
from ..protocol.changes import Successor
from ..protocol.data import Deal
from ..protocol.manifest import Manifest, Rules
from ..protocol.messages import Contact, Head
from ..protocol.records import Checkpoint
from ..protocol.standing import Order
from .alerts import Alert
from .config import Config
from .jobs import Position


class LinkView(NamedTuple):
    outbound: bool
    since: float
    head: Head | None
    contact: Contact | None


class View(msgspec.Struct, frozen=True):
    """As of the last event. Later events change nothing in it but how far back its blocks link."""

    manifest: Manifest
    config: Config
    contact: Contact  # this node's own
    catch_up: State
    chain: tuple[Block, ...]  # the head chain's recent rounds, oldest first
    position: Position | None  # of the replica, once it has weights
    is_training: bool
    is_jumping: bool  # a download of another chain's checkpoint is making progress
    checkpoints: tuple[Checkpoint, ...]  # with their weights on this disk, whichever chain they are of
    stalled: frozenset[bytes]  # blobs whose download makes no progress
    neighbours: Mapping[bytes, LinkView]
    statuses: Mapping[bytes, Sighting]
    orders: tuple[Order, ...]  # the host's recent ones
    pending_orders: tuple[Order, ...]  # those that the head has yet to apply
    network_wait: float | None  # the share of its recent time that it has waited for updates
    reported_round: int
    deal: Deal = Deal()
    newest_checkpoint: Checkpoint | None = None  # on its chain
    alerts: tuple[Alert, ...] = ()
    successor: Successor | None = None
    applicants: tuple[bytes, ...] = ()  # in the order of the queue
    stage_speed: float = 0.0
    awaits_rollback: bool = False  # its replica cannot go on without those weights

    @property
    def head(self) -> Block:
        return self.chain[-1]

    @property
    def rules(self) -> Rules:
        """As the host has changed them."""
        return in_force(self.head.standing, self.manifest.rules)
