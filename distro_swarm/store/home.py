"""A home folder: everything that one node keeps about one run."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import filelock

from ..ledger.chain import genesis
from ..protocol.errors import FormatError, UserError, VersionError
from ..protocol.identity import Identity
from ..protocol.manifest import Manifest
from .blobs import BlobStore
from .files import remove_partial_files, write_atomically
from .log import Log, LogDamaged


@contextmanager
def explaining_disk_errors(folder: Path) -> Iterator[None]:
    """Turns a full, read-only or damaged disk into a message with a remedy."""
    try:
        yield
    except LogDamaged as error:
        raise _damaged_log(folder, error) from None
    except (OSError, sqlite3.DatabaseError) as error:
        code = getattr(error, "sqlite_errorname", None) or errno.errorcode.get(getattr(error, "errno", 0), "")
        if code in ("ENOSPC", "EDQUOT", "EFBIG", "SQLITE_FULL") or code.startswith("SQLITE_IOERR"):
            raise UserError(
                f"Writing to {folder} failed, most likely because its disk is full ({error}).",
                "Free some space and run the same command again; it resumes where it stopped.",
            ) from None
        if code in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            raise _damaged_log(folder, error) from None
        if code in ("EACCES", "EPERM", "EROFS", "ENOTDIR", "EEXIST", "SQLITE_CANTOPEN", "SQLITE_READONLY"):
            raise UserError(
                f"Cannot use {folder} as a home folder ({error}).",
                "Pass --home with a folder you can write to.",
            ) from None
        raise


def _damaged_log(folder: Path, error: Exception) -> UserError:
    return UserError(
        f"The log in {folder} is damaged ({error}).",
        "Move log.db* out of that folder and join again: the node keeps its identity and fetches the rest.",
    )


class Home:
    """`writing` takes the folder's lock, which the system releases however the process ends."""

    def __init__(self, folder: Path, *, writing: bool = True) -> None:
        self.folder = folder.expanduser().absolute()
        self.identity_path = self.folder / "identity.key"
        self.momentum_path = self.folder / "momentum.safetensors"
        self.private_path = self.folder / "private"  # apart from the blobs, which are served to anyone
        self._manifest_path = self.folder / "manifest.bin"
        self._lock = filelock.FileLock(self.folder / "lock", thread_local=False)
        self.blobs = BlobStore(self.folder / "blobs")
        if not writing and not self._manifest_path.is_file():
            raise UserError(
                f"{self.folder} holds no run.",
                "Join one first, or pass --home with the folder that a node used.",
            )
        with explaining_disk_errors(self.folder):
            if writing:
                self._take_lock()
            try:
                self.manifest = self._read_manifest()
                self.log = Log(self.folder / "log.db")
            except VersionError as error:
                raise UserError(
                    f"{self.folder} was written by another release: {error}.", "Upgrade distro-swarm."
                ) from None
            if self.manifest:
                self.log.start(genesis(self.manifest))

    def _take_lock(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        owner = self.folder / "pid"
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            pid = owner.read_text()[:10] if owner.exists() else "unknown"
            raise UserError(
                f"Another node (process {pid}) is using the home folder {self.folder}.",
                "Stop it, or give this one its own folder with --home.",
            ) from None
        with suppress(OSError):  # only for the message above; a full disk must not stop a start
            owner.write_text(str(os.getpid()))
        for place in ("*", "blobs/*/*"):
            remove_partial_files(self.folder, place)

    def _read_manifest(self) -> Manifest | None:
        if not self._manifest_path.exists():
            return None
        try:
            manifest = Manifest.decode(self._manifest_path.read_bytes())
        except VersionError:
            raise
        except FormatError:
            manifest = None
        if manifest is None or not manifest.is_authentic:
            raise UserError(
                f"{self._manifest_path} is damaged.", "Move it away and join the same run again to fetch it."
            )
        return manifest

    def adopt(self, manifest: Manifest) -> None:
        """Ties this home to a run for good."""
        if self.log.fact("root") and self.log.root.run != manifest.id:
            held = f"the run {self.manifest.name!r}" if self.manifest else "another run"
            raise UserError(
                f"{self.folder} belongs to {held} ({self.log.root.run.hex()[:8]}), "
                f"not to {manifest.name!r} ({manifest.id.hex()[:8]}).",
                "Pass --home with a new folder; this one is left as it is.",
            )
        write_atomically(self._manifest_path, manifest.encode())
        self.manifest = manifest
        self.log.start(genesis(manifest))

    def identity(self) -> Identity:
        return self._key(self.identity_path)

    def run_key(self) -> Identity:
        """The key that signs the manifest of a run built here."""
        return self._key(self.folder / "run.key")

    @property
    def is_founder(self) -> bool:
        has_key = (self.folder / "run.key").exists()
        return has_key and self.manifest is not None and self.manifest.author == self.run_key().key

    @staticmethod
    def _key(path: Path) -> Identity:
        if not path.exists():
            write_atomically(path, Identity().encode(), mode=0o600)
        if path.stat().st_mode & 0o077:  # as a copy from a backup often is
            with suppress(OSError):
                path.chmod(0o600)
        try:
            return Identity.decode(path.read_bytes())
        except FormatError:
            raise UserError(
                f"The key file {path} is damaged.",
                "Restore it from a backup, or move it away to get a new key.",
            ) from None

    def close(self) -> None:
        self.log.close()
        self._lock.release()


@contextmanager
def open_home(folder: Path, *, writing: bool = True) -> Iterator[Home]:
    with closing(Home(folder, writing=writing)) as home, explaining_disk_errors(home.folder):
        yield home
