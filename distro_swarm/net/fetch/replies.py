"""Answers to neighbours' requests."""

from collections.abc import Iterable

from ...protocol.codec import digest
from ...protocol.messages import Data, Missing, Seals
from ...store.blobs import BlobStore
from ...store.log import Log


def answer(id_: bytes, log: Log, blobs: BlobStore) -> Data | Missing:
    """What this disk has damaged counts as missing: a neighbour would take it for an attack."""
    if body := log.update_bytes(id_):
        data = Data(body, log.sole_piece(id_))
    elif body := log.piece(id_) or log.checkpoint_bytes(id_):
        data = Data(body)
    else:
        return Missing(id_) if (body := blobs.chunk(id_)) is None else Data(body)
    return data if digest(body) == id_ else Missing(id_)


def seals_after(known: Iterable[bytes], log: Log) -> Seals:
    shared = next((round_ for round_ in map(log.round_of, known) if round_ is not None), None)
    return Seals(() if shared is None else tuple(log.seals_after(shared)))
