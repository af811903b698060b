"""Shards that are slices of token files on the web."""

import http.client
import urllib.error
import urllib.request

import numpy as np

from ...protocol.data import Shard
from ...protocol.errors import UserError
from ...store.blobs import BlobStore, name_of
from .shards import encode_shard

TIMEOUT_SECONDS = 30
RANGE_NOT_SATISFIABLE = 416


def read_range(url: str, offset: int, size: int) -> bytes:
    """Fewer bytes at the end of the file."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-{offset + size - 1}"})
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            if response.status != http.client.PARTIAL_CONTENT:
                raise UserError(
                    f"{url} cannot be read in parts.", "Use a server that answers Range requests."
                )
            data: bytes = response.read(size)
            if response.length and len(data) < size:
                raise http.client.IncompleteRead(data)
            return data
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == RANGE_NOT_SATISFIABLE:
            return b""
        raise UserError(f"Cannot read {url}: {error!s:.200}.", "Check that address.") from None


def fetch_shard(shard: Shard, url: str, blobs: BlobStore) -> None:
    """Stores nothing unless it has the shard's hash."""
    assert shard.slice is not None
    dtype = np.dtype(shard.slice.token_type)
    data = read_range(url, shard.slice.offset, shard.slice.tokens * dtype.itemsize)
    encoded = encode_shard(np.frombuffer(data, dtype, len(data) // dtype.itemsize))
    if name_of([encoded]) != shard.blob:
        raise UserError(f"{url} is not the file that the run was made from.", "Tell the run's host.")
    blobs.put(encoded)
