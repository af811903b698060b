"""Turns a run file into a signed run in a home, once."""

from collections.abc import Callable

from ..protocol.errors import UserError
from ..protocol.reports import Report
from ..store.home import Home
from ..train.runfile import RunFile
from .pacing import paced


def found_run(home: Home, run_file: RunFile, report: Callable[[Report], None]) -> None:
    if home.manifest is not None or home.log.fact("root"):
        if home.manifest is None or home.log.fact("run_file") != run_file.fingerprint or not home.is_founder:
            name = f"the run {home.manifest.name!r}" if home.manifest else "a run"
            raise UserError(
                f"{home.folder} already holds {name}, which was not built from {run_file.path} as it is now.",
                "For a new run, pass a new --home. To go on with that one, leave out the run file.",
            )
        return
    from ..train.prepare import build_manifest

    manifest = home.run_key().sign(build_manifest(run_file, home.blobs, paced(report)))
    home.blobs.sync()  # until a peer joins, this is the only copy
    home.log.set_fact("run_file", run_file.fingerprint)
    home.adopt(manifest)
