"""Checkpoint records as files beside the log, so that a run can go on from its weights if the log is lost."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..protocol.codec import digest
from ..protocol.errors import FormatError
from ..protocol.records import Checkpoint
from .files import make_folder, remove, sync_file, sync_folder, write_atomically


class CheckpointFiles:
    def __init__(self, folder: Path) -> None:
        self.folder, self._syncing = folder, ThreadPoolExecutor(1, "checkpoints")

    def _path(self, checkpoint: Checkpoint) -> Path:
        return self.folder / f"{checkpoint.id.hex()}.bin"

    def read(self) -> list[Checkpoint]:
        """Those that are intact, the best chain's first."""
        found = []
        for path in self.folder.glob("*.bin"):
            with suppress(FormatError, FileNotFoundError):  # a running node may just have let it go
                if digest(body := path.read_bytes()).hex() == path.stem:
                    found.append(Checkpoint.decode(body))
        return sorted(found, key=lambda one: (one.totals.weight, one.totals.updates), reverse=True)

    def put(self, checkpoint: Checkpoint) -> None:
        path, body = self._path(checkpoint), checkpoint.encode()
        if not (path.exists() and path.read_bytes() == body):
            make_folder(self.folder)
            write_atomically(path, body, sync=False)  # the disk is busy with its weights just now
            self._syncing.submit(self._sync, path)

    def _sync(self, path: Path) -> None:
        with suppress(OSError):  # it may be gone already, and the log has it too
            sync_file(path)
        sync_folder(self.folder)

    def delete(self, checkpoint: Checkpoint) -> None:
        remove(self._path(checkpoint))
