"""Payloads of more than one piece, each in a file that is named by its update's id."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..protocol.limits import MIB
from .files import make_folder, read_file, remove, replacing, sync_folder

MOST_UNWRITTEN_BYTES = 256 * MIB  # then `put` waits for the disk


class Payloads:
    """In memory, for a log that is. Any thread may read."""

    def __init__(self) -> None:
        self._in_memory: dict[bytes, bytes] = {}

    def put(self, id_: bytes, payload: bytes) -> None:
        self._in_memory[id_] = payload

    def read(self, id_: bytes, start: int = 0, size: int | None = None) -> bytes | None:
        payload = self._in_memory.get(id_)
        return payload and payload[start : size and start + size]

    def file(self, id_: bytes) -> Path | None:
        return None

    def delete(self, id_: bytes) -> None:
        self._in_memory.pop(id_, None)

    def ids(self) -> set[bytes]:
        return set(self._in_memory)

    def sync(self) -> None:
        """Returns once all earlier changes would last through a power cut."""


class PayloadFiles(Payloads):
    """A thread writes and deletes them, in order. A file gets its name only once it is synced."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._disk = folder, ThreadPoolExecutor(1, "payloads")
        self._failure: BaseException | None = None
        self._has_new_names = False

    def _path(self, id_: bytes) -> str:
        return f"{self._folder}{os.sep}{id_.hex()}"

    def _note_failure(self, done: "Future[None]") -> None:
        self._failure = self._failure or done.exception()

    def put(self, id_: bytes, payload: bytes) -> None:
        """Raises what an earlier write met."""
        if self._failure or len(self._in_memory) * len(payload) > MOST_UNWRITTEN_BYTES:
            self.sync()
        super().put(id_, payload)
        self._disk.submit(self._write, id_, payload).add_done_callback(self._note_failure)

    def _write(self, id_: bytes, payload: bytes) -> None:
        make_folder(self._folder)
        with replacing(self._path(id_), sync=False) as file:
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        self._has_new_names = True
        if self._in_memory.get(id_) is payload:  # else it was deleted and put again
            self._in_memory.pop(id_, None)

    def read(self, id_: bytes, start: int = 0, size: int | None = None) -> bytes | None:
        return super().read(id_, start, size) or read_file(self._path(id_), start, size)

    def file(self, id_: bytes) -> Path | None:
        return None if id_ in self._in_memory else Path(self._path(id_))

    def delete(self, id_: bytes) -> None:
        super().delete(id_)
        self._disk.submit(remove, self._path(id_)).add_done_callback(self._note_failure)

    def ids(self) -> set[bytes]:
        return super().ids() | {bytes.fromhex(path.name) for path in self._folder.glob("[0-9a-f]" * 64)}

    def sync(self) -> None:
        self._disk.submit(self._sync_names).result()
        if self._failure:
            raise self._failure

    def _sync_names(self) -> None:
        if self._has_new_names:
            self._has_new_names = False
            sync_folder(self._folder)
