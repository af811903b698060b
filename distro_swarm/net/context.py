"""What all the parts of one node's core share."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from ..ledger.ledger import Ledger
from ..protocol.identity import Identity
from ..protocol.manifest import Manifest
from ..protocol.reports import Report
from ..store.blobs import BlobStore
from ..store.log import Log
from .catch_up import CatchUp
from .neighbours import Neighbours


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
