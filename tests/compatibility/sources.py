"""Runs a node of `tests.harness` on another copy of the source: pass `partial(use, folder)` as `prepare`."""

import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIRST_RELEASE_COMMIT = "585493e"
PACKAGES = {"distro_swarm": "distro_swarm", "distro_peer": "peer", "distro_bootstrap": "bootstrap"}


def check_out(commit, folder):
    for package, path in PACKAGES.items():
        archive = subprocess.run(["git", "archive", f"{commit}:{path}"], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, (
            f"This test needs commit {commit} from git's history: {archive.stderr.decode().strip()}. "
            "Run it in a full clone, or after `git fetch --unshallow`."
        )
        (folder / package).mkdir()
        subprocess.run(["tar", "-x", "-C", folder / package], input=archive.stdout, check=True)


def run_before(module, method, action):
    """`method` is `Class.name`, and `action` gets its arguments."""
    class_name, name = method.split(".")
    owner = getattr(import_module(f"distro_swarm.{module}"), class_name)
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        action(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def note(text):
    print(text, file=sys.stderr, flush=True)


def use(folder=None):
    """Without a folder, today's source. A node notes on stderr each ban that it imposes."""
    if folder:
        for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        assert all(Path(import_module(name).__file__).is_relative_to(folder) for name in PACKAGES)
    run_before("train.learner", "Learner.compute", lambda *_, **__: time.sleep(0.1))  # spares the processor
    run_before("net.overlay", "Overlay.link_down", lambda *_, ban=False: ban and note("imposed a ban"))


def assert_nobody_was_banned(swarm):
    assert [process.name for process in swarm.processes if "imposed a ban" in process.stderr] == []


def assert_all_were_linked(nodes):
    for node in nodes:
        linked = {peer for event in node.events("neighbours") for peer in event["peers"]}
        assert {other.peer_id for other in nodes if other is not node} <= linked, node.story()
