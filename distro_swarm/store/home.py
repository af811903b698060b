"""A home folder: everything that one node keeps about one run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import filelock

from ..ledger.chain import genesis
from ..protocol.errors import FormatError, UserError, VersionError
from ..protocol.identity import Identity
from ..protocol.manifest import Manifest
from ..protocol.reports import Notice
from .blobs import BlobStore
from .catalogs import data_blobs
from .checkpoints import CheckpointFiles
from .disk_errors import explaining_disk_errors as explaining_disk_errors
from .files import make_folder, remove_partial_files, write_atomically
from .log import Kept, Log, LogDamaged
from .payloads import PayloadFiles
from .rescue import rescue_weights

LOCK_SECONDS = 0.2  # `has_node` holds the lock for a moment


class Home:
    """`writing` takes the folder's lock, which the system releases however the process ends."""

    def __init__(self, folder: Path, *, writing: bool = True) -> None:
        self.folder = folder.expanduser().absolute()
        self.identity_path = self.folder / "identity.key"
        self.run_key_path = self.folder / "run.key"
        self.momentum_path = self.folder / "momentum.safetensors"
        self.buffers_path = self.folder / "buffers.safetensors"
        self.budget_path = self.folder / "privacy.json"
        self.private_path = self.folder / "private"  # apart from the blobs, which are served to anyone
        self.plans_path = self.folder / "sources"
        self._manifest_path = self.folder / "manifest.bin"
        self._lock = filelock.FileLock(self.folder / "lock", thread_local=False)
        self._checkpoints = CheckpointFiles(self.folder / "checkpoints")
        self.blobs = BlobStore(self.folder / "blobs")
        self._notices: list[Notice] = []
        with explaining_disk_errors(self.folder), ExitStack() as opened:
            if writing:
                self._take_lock()
                opened.callback(self._lock.release)
                for place in ("*", "blobs/*/*", "checkpoints/*", "payloads/*", "rescued/*"):
                    remove_partial_files(self.folder, place)
            elif not any((self.folder / name).exists() for name in ("manifest.bin", "log.db", "checkpoints")):
                raise self._no_run()
            try:
                log = Log(self.folder / "log.db", self._checkpoints, PayloadFiles(self.folder / "payloads"))
                self.log = opened.enter_context(closing(log))
                self.manifest = self._read_manifest()
            except VersionError as error:
                raise UserError(
                    f"{self.folder} was written by another release: {error}.", "Upgrade distro-swarm."
                ) from None
            if writing:
                self.log.recover()
            if self.manifest is None:
                if not writing:
                    raise self.lost_manifest() or self._no_run()
            elif writing:
                self._note_lost_identity()
                self.adopt(self.manifest)
            elif not self.log.fact("root"):  # only a node starts the log again
                self.log = opened.enter_context(closing(Log(":memory:")))
                self._start_log(self.manifest)
            opened.callback(self.blobs.close)
            self._opened = opened.pop_all()

    def take_notices(self) -> list[Notice]:
        """What was found lost since the last call, to be passed on to the user."""
        notices, self._notices = self._notices, []
        return notices

    def _no_run(self) -> UserError:
        return UserError(
            f"{self.folder} holds no run.", "Join one first, or pass --home with the folder that a node used."
        )

    def lost_manifest(self) -> UserError | None:
        """The error for a home that has lost its manifest but still holds the run's weights or log."""
        if self.manifest or not self._held_run():
            return None
        return UserError(
            f"{self.folder} holds a run, but its manifest.bin is missing.",
            "Restore that file from a backup or from any node's home, or join the same run by its address.",
        )

    def _held_run(self) -> bytes | None:
        if self.log.fact("root"):
            return self.log.root.run
        return next((checkpoint.run for checkpoint in self._checkpoints.read()), None)

    def _take_lock(self) -> None:
        make_folder(self.folder, 0o700)
        owner = self.folder / "pid"
        try:
            self._lock.acquire(timeout=LOCK_SECONDS)
        except filelock.Timeout:
            pid = "unknown"
            with suppress(OSError, ValueError):
                pid = str(int(owner.read_bytes()))
            raise UserError(
                f"Another node (process {pid}) is using the home folder {self.folder}.",
                "Stop it, or give this one its own folder with --home.",
            ) from None
        with suppress(OSError):  # only for the message above; a full disk must not stop a start
            owner.write_text(str(os.getpid()))

    @property
    def has_node(self) -> bool:
        return has_node(self.folder)

    def _read_manifest(self) -> Manifest | None:
        copy = self.log.fact("manifest")
        spare = _authentic(copy) if copy else None
        if spare and self.log.fact("root") and self.log.root.run != spare.id:
            raise LogDamaged("it names two runs")
        if not self._manifest_path.exists():
            return spare
        manifest = _authentic(self._manifest_path.read_bytes())
        if manifest and (not self.log.fact("root") or self.log.root.run == manifest.id):
            return manifest
        raise UserError(
            f"{self._manifest_path} is {'of another run than log.db' if manifest else 'damaged'}.",
            "Move it away and run the same command again: the log has a copy."
            if spare
            else "Replace it from a backup or from any node's home, or move it away and join the same run.",
        )

    def adopt(self, manifest: Manifest) -> None:
        """Ties this home to a run for good."""
        held = self.manifest.id if self.manifest else self._held_run()
        if held and held != manifest.id:
            name = f"the run {self.manifest.name!r}" if self.manifest else "another run"
            raise UserError(
                f"{self.folder} belongs to {name} ({held.hex()[:8]}), "
                f"not to {manifest.name!r} ({manifest.id.hex()[:8]}).",
                "Pass --home with a new folder; this one is left as it is.",
            )
        if not self._manifest_path.exists():
            write_atomically(self._manifest_path, manifest.encode())
        self.manifest = manifest
        if self.log.fact("manifest") != manifest.encode():
            self.log.set_fact("manifest", manifest.encode())
        logged = [kept.checkpoint for kept in self.log.checkpoints()]
        filed = [one for one in self._checkpoints.read() if one.run == manifest.id]
        if not (self.log.fact("root") and self._checkpoints.folder.is_dir()):
            named = (manifest.weights, *manifest.assets, *(one.weights for one in (*logged, *filed)))
            named += tuple(stage.weights for stage in manifest.stages)
            data = {*manifest.shards, *data_blobs(self.blobs, manifest.sources)}
            self._notices += rescue_weights(self.blobs, {*named, *data}, self.folder / "rescued")
        if not self.log.fact("root"):
            self._start_log(manifest)
        make_folder(self._checkpoints.folder)
        for checkpoint in logged:
            self._checkpoints.put(checkpoint)
        for checkpoint in filed:
            if checkpoint not in logged:  # the log is new, or older than the rest of the folder
                self.log.put_checkpoint(Kept(checkpoint, self.blobs.has(checkpoint.weights)))

    def _start_log(self, manifest: Manifest) -> None:
        filed = (one for one in self._checkpoints.read() if one.run == manifest.id)
        root = next((one for one in filed if self.blobs.is_intact(one.weights)), genesis(manifest))
        self.log.start(root)
        if root.round:
            message = (
                f"The log was missing, so this node goes on from its checkpoint of round {root.round:,}. "
                "It fetches later rounds from any node that has them."
            )
            self._notices.append(Notice("log_lost", message))

    def _note_lost_identity(self) -> None:
        if not self.identity_path.exists():
            message = (
                f"{self.identity_path} was missing, so this node has a new peer id. Its old address and "
                "invitation work again only if you stop it and restore that file."
            )
            self._notices.append(Notice("new_identity", message))

    def identity(self) -> Identity:
        return _key(
            self.identity_path,
            "Restore it from a backup. Or move it away to get a new peer id: the node keeps its weights, "
            "but its address changes, and in an invite-only run it needs a new invitation.",
        )

    def run_key(self) -> Identity:
        """The key that signs the manifest of a run built here."""
        if self.manifest and (problem := self.run_key_problem()):
            raise problem
        return _key(self.run_key_path, "Move it away to get a new key: this home has no run that needs it.")

    def run_key_problem(self) -> UserError | None:
        """Why this home cannot sign for its run, if it cannot."""
        if not self.run_key_path.exists():
            return UserError(
                f"{self.folder} does not hold this run's key, run.key.",
                "Use --home with the folder that built the run, or restore that file from a backup.",
            )
        try:
            if self.manifest and _key(self.run_key_path, "").key == self.manifest.author:
                return None
            cause = f"{self.run_key_path} is not this run's key."
        except UserError as error:
            cause = error.cause
        except OSError as error:
            return UserError(
                f"Cannot read {self.run_key_path} ({error.strerror}).",
                "Let this user read it, or restore it from a backup.",
            )
        return UserError(cause, "Restore it from a backup: no new key can steer this run.")

    @property
    def is_founder(self) -> bool:
        return self.run_key_problem() is None

    def close(self) -> None:
        self._opened.close()


def has_node(folder: Path) -> bool:
    """For a reader: whether a node is running in this home."""
    with suppress(filelock.Timeout), filelock.FileLock(folder / "lock", timeout=0):
        return False
    return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps nodes out of a home, whatever state it is in."""
    with ExitStack() as stack, explaining_disk_errors(folder):
        try:
            stack.enter_context(filelock.FileLock(folder / "lock", timeout=LOCK_SECONDS))
        except filelock.Timeout:
            raise UserError(f"A node is running in {folder}.", "Stop it first.") from None
        yield


def _authentic(body: bytes) -> Manifest | None:
    try:
        manifest = Manifest.decode(body)
    except VersionError:
        raise
    except FormatError:
        return None
    return manifest if manifest.is_authentic else None


def _key(path: Path, remedy: str) -> Identity:
    if not path.exists():
        write_atomically(path, Identity().encode(), mode=0o600)
    try:
        key = Identity.decode(path.read_bytes())
    except FormatError:
        raise UserError(f"The key file {path} is damaged.", remedy) from None
    if path.stat().st_mode & 0o077:  # as a copy from a backup often is
        with suppress(OSError):
            path.chmod(0o600)
    return key


@contextmanager
def open_home(folder: Path, *, writing: bool = True) -> Iterator[Home]:
    with closing(Home(folder, writing=writing)) as home, explaining_disk_errors(home.folder):
        yield home
