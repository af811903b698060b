"""What all the parts of one node's core share."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from ..ledger.ledger import Ledger
from ..ledger.standing import is_member
from ..protocol.identity import Identity
from ..protocol.manifest import Manifest
from ..protocol.reports import Report
from ..store.blobs import BlobStore
from ..store.log import Log
from .catch_up import CatchUp
from .neighbours import Neighbours


def is_known(ledger: Ledger, neighbours: Neighbours, peer: bytes) -> bool:
    """False for a stranger in a run that admits by work: a node that is no member and shows no invitation."""
    link = neighbours.by_key.get(peer)
    return not ledger.rules.by_work or is_member(ledger.head.standing, peer) or bool(link and link.admission)


class Context(NamedTuple):
    manifest: Manifest
    identity: Identity
    log: Log
    blobs: BlobStore
    random: Random
    ledger: Ledger
    neighbours: Neighbours
    catch_up: CatchUp
    report: Callable[[Report], None]
