"""A peer's own shards, in a store of their own, so that no request from the swarm can reach them."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ...protocol.codec import Hash, digest
from ...protocol.errors import UserError
from ...store.blobs import BlobStore
from ...store.files import write_atomically
from ..spec import Extent, TaskSpec
from .notes import warned
from .shards import SHARD_VERSION, Sharded, decode_shard, encode_shard
from .sources import Source

READING_VERSION = 2  # raise it when the same files give other tokens


def own_source(spec: TaskSpec, path: Path) -> Source:
    return Source((path,), column=spec.column, token_type=spec.token_type)


@contextmanager
def run_settings_fixed(spec: TaskSpec) -> Iterator[None]:
    """For reading a peer's own files. Names what is left out, and replaces advice to edit the run file."""
    try:
        with warned():
            yield
    except UserError as error:
        if "[data]" not in error.remedy and "[model]" not in error.remedy:
            raise
        raise UserError(
            error.cause,
            f"The run's settings are fixed, so change the data: this run reads UTF-8 text, tables with one "
            f"{spec.column or 'text'!r} column, with 'messages' or with 'prompt' and 'completion', "
            "and its own model's token ids as .npy.",
        ) from None


class _Index(msgspec.Struct):
    stamp: Hash  # of the run, the versions and the files; an index with another stamp is made again
    shards: tuple[Hash, ...]
    extent: Extent
    held_out: Hash | None


class PrivateShards(BlobStore):
    """Without a `folder` they last as long as this object."""

    def __init__(self, folder: Path | None) -> None:
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="distro-private-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().__init__(folder)
        self._index_path = folder / "index"

    def prepared(self, run: bytes, source: Source, write: Callable[[], Sharded]) -> Sharded:
        """What `write` last stored here for these files. Calls it if they have changed."""
        files = [
            (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files()
        ]
        stamp = digest(run + ascii((SHARD_VERSION, READING_VERSION, files)).encode())
        if kept := self._kept(stamp):
            return kept
        for chunk in self.all_chunks():
            self.delete_chunk(chunk)
        sharded = write()
        held_out = None if sharded.held_out is None else self.put(encode_shard(sharded.held_out))
        index = _Index(stamp, sharded.shards, sharded.extent, held_out)
        write_atomically(self._index_path, msgspec.msgpack.encode(index))
        return sharded

    def _kept(self, stamp: bytes) -> Sharded | None:
        with suppress(OSError, ValueError):
            index = msgspec.msgpack.decode(self._index_path.read_bytes(), type=_Index)
            if index.stamp == stamp and all(map(self.has, filter(None, (*index.shards, index.held_out)))):
                held_out = decode_shard(self.stream(index.held_out)) if index.held_out else None
                return Sharded(index.shards, index.extent, held_out)
        return None
