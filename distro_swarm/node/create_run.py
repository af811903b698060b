"""Turns a run file into a signed run in a home, once, and rebuilds what that home loses of it."""

import secrets
from collections.abc import Callable

from msgspec.structs import replace

from ..protocol.codec import digest
from ..protocol.errors import UserError
from ..protocol.manifest import Manifest
from ..protocol.reports import Notice, Report
from ..store.catalogs import data_blobs
from ..store.home import Home
from ..train.runfile import RunFile
from .worker.pacing import paced

SALT_BYTES = 16


def _nonce(salt: bytes, run_file: RunFile) -> bytes:
    """Lets a manifest show which settings it was built from, whatever else its home has lost."""
    return salt + digest(salt + run_file.fingerprint)[SALT_BYTES:]


def _build(home: Home, run_file: RunFile, nonce: bytes, report: Callable[[Report], None]) -> Manifest:
    """The nonce seeds the first weights, so that they can be built again."""
    import torch

    from ..train.prepare import build_manifest

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int.from_bytes(nonce[:8]))
        manifest = build_manifest(run_file, home.blobs, paced(report))
    home.blobs.sync()  # until a peer joins, this is the only copy
    return replace(manifest, nonce=nonce)


def found_run(home: Home, run_file: RunFile, report: Callable[[Report], None]) -> None:
    if home.manifest:
        _check_same_run(home, home.manifest, run_file)
        _rebuild(home, home.manifest, run_file, report)
        _note_streams(home, run_file)
        return
    if problem := home.lost_manifest():
        raise problem
    key = home.run_key()
    manifest = _build(home, run_file, _nonce(secrets.token_bytes(SALT_BYTES), run_file), report)
    _note_streams(home, run_file)
    home.log.set_fact("run_file", run_file.fingerprint)
    home.adopt(key.sign(manifest))


def _note_streams(home: Home, run_file: RunFile) -> None:
    if any(data.is_streamed for data in (run_file.data, *run_file.sources.values())):
        from ..train.plans import save_plan
        from ..train.run_data import plans_of

        for plan in plans_of(run_file):
            save_plan(home.plans_path, plan)


def _check_same_run(home: Home, manifest: Manifest, run_file: RunFile) -> None:
    noted = home.log.fact("run_file")  # all that a run of the first release has
    if noted == run_file.fingerprint or manifest.nonce == _nonce(manifest.nonce[:SALT_BYTES], run_file):
        return
    if noted:
        problem = f"which was not built from {run_file.path} as it is now"
    else:
        problem = f"and has no record that it was built from {run_file.path} as it is now"
    raise UserError(
        f"{home.folder} already holds the run {manifest.name!r}, {problem}.",
        "For a new run, pass a new --home. To go on with that one, leave out the run file.",
    )


def _lacks_blobs(home: Home, manifest: Manifest, has: Callable[[bytes], bool]) -> bool:
    later = (kept.checkpoint for kept in home.log.checkpoints() if kept.checkpoint.round)
    has_later = home.log.root.round or any(home.blobs.has(checkpoint.weights) for checkpoint in later)
    first_weights = [] if has_later else [manifest.weights]
    standing = home.log.standing_at(home.log.last_round)
    data = data_blobs(
        home.blobs, [one for one in manifest.sources if not (one.bookmark and standing.sources)]
    )
    return not all(map(has, (*first_weights, *manifest.assets, *manifest.shards, *data)))


def _rebuild(home: Home, manifest: Manifest, run_file: RunFile, report: Callable[[Report], None]) -> None:
    # Reading everything is slow, and worth it only while no other node can be expected to have a copy.
    if not _lacks_blobs(home, manifest, home.blobs.has if home.log.last_round else home.blobs.is_intact):
        return
    report(
        Notice("rebuilding", f"Some of the run's data or weights are lost. Rebuilding from {run_file.path}.")
    )
    try:
        _build(home, run_file, manifest.nonce, report)
        problem = (
            "The files or libraries that it was built with have changed, or an earlier release built it."
        )
    except UserError as error:
        problem = str(error)
    home.blobs.has_met_damage = False
    if _lacks_blobs(home, manifest, home.blobs.has):
        message = (
            f"Could not rebuild them all. {problem} This node fetches the rest from any node that has it. "
            "If none has, start a new run with a new --home."
        )
        report(Notice("lacking", message))


def check_hosted(home: Home, run_file: RunFile | None, report: Callable[[Report], None]) -> None:
    """Tells a run's founder what its home lacks. None of it stops the run from being served."""
    if not (home.manifest and (run_file or home.log.fact("run_file") or home.run_key_path.exists())):
        return
    if problem := home.run_key_problem():
        report(Notice("no_run_key", f"{problem} Until then this home cannot sign orders or invitations."))
    if not run_file and _lacks_blobs(home, home.manifest, home.blobs.has):
        message = (
            "This home lacks some of the run's data or first weights. It fetches them from any node that has "
            "them. To rebuild them instead, start it with its run file: distro-bootstrap host RUN.toml"
        )
        report(Notice("lacking", message))
