"""Real node processes for tests and benchmarks, watched through their JSON events.

Nodes are forked from a server that has imported torch once, which saves seconds each. Pass `env` to start
one from scratch instead.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path

import psutil

os.environ["DISTRO_CONFIG"] = os.devnull  # the developer's own settings must not reach test nodes
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve the other processes

TIMEOUT = 150
PEER, BOOTSTRAP = "distro_peer.main", "distro_bootstrap.main"

_forks = multiprocessing.get_context("forkserver")


def preload(*libraries):
    """Has the server import these too, unless it has already started its first node."""
    _forks.set_forkserver_preload(
        [
            "distro_swarm.transport.hivemind_transport",
            "distro_swarm.node.worker.model_worker",
            "distro_swarm.node.watcher",
            "distro_swarm.train.prepare",
            "distro_swarm.console.serving",
            PEER,
            BOOTSTRAP,
            __name__,
            *libraries,
        ]
    )


preload()


def _forked_main(module, arguments, output, errors, namespace, prepare):
    gc.freeze()  # or each full collection would walk, and so copy, all that the server has imported
    os.setpgid(0, 0)
    if namespace and ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0):
        raise OSError(f"cannot enter the namespace {namespace}")
    for descriptor, path in ((1, output), (2, errors)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import_module("torch").seed()
    if prepare:
        prepare()
    sys.exit(import_module(module).main(arguments))


def until(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return result


class Process:
    """`prepare`, a picklable callable, runs in the child first: the place to inject a fault."""

    def __init__(self, log, module, arguments, *, home=None, env=None, namespace=None, prepare=None):
        self.name, self.home = log.name, home
        self._output, self._errors = Path(f"{log}.out"), Path(f"{log}.err")
        self._output.touch()
        self._errors.touch()
        self._events, self._offset = [], 0
        arguments = [str(argument) for argument in arguments]
        if env is None:
            settings = (module, arguments, self._output, self._errors, namespace, prepare)
            self._child = _forks.Process(target=_forked_main, args=settings)
            self._child.start()
        else:
            prefix = ["ip", "netns", "exec", namespace] if namespace else []
            with self._output.open("a") as output, self._errors.open("a") as errors:
                self._child = subprocess.Popen(
                    [*prefix, sys.executable, "-m", module, *arguments],
                    stdout=output,
                    stderr=errors,
                    env=os.environ | env,
                    process_group=0,
                )
        self.pid = self._child.pid

    @property
    def status(self):
        return self._child.poll() if isinstance(self._child, subprocess.Popen) else self._child.exitcode

    @property
    def stdout(self):
        return self._output.read_text()

    @property
    def stderr(self):
        return self._errors.read_text()

    def events(self, kind=None, /, **fields):
        with self._output.open("rb") as output:
            output.seek(self._offset)
            lines = output.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        self._events += [json.loads(line) for line in lines]
        return [
            event
            for event in self._events
            if kind in (None, event["event"])
            and all(event.get(key) == value for key, value in fields.items())
        ]

    def story(self):
        logs = [path.read_text()[-1500:] for path in self.home.glob("diagnostic.log")] if self.home else []
        said = [self.stdout[-1500:], self.stderr[-3000:], *logs]
        return "\n".join([f"{self.name} (status {self.status})", *said])

    def wait_for(self, kind, /, test=lambda event: True, *, timeout=TIMEOUT, **fields):
        def found():
            has_ended = self.status is not None
            event = next(filter(test, self.events(kind, **fields)), None)
            assert event or not has_ended, f"no {kind} {fields} from {self.story()}"
            return event

        return until(found, lambda: f"{kind} {fields} from {self.story()}", timeout)

    def wait_for_round(self, number):
        return self.wait_for("round", lambda event: event["round"] >= number)

    @property
    def address(self):
        return self.wait_for("listening")["address"]

    @property
    def peer_id(self):
        return self.wait_for("listening")["peer_id"]

    def chain(self):
        """The rounds that stand, by number."""
        rounds = {}
        for event in self.events():
            if event["event"] == "round":
                rounds[event["round"]] = event
            elif event["event"] == "reorg":
                rounds = {number: done for number, done in rounds.items() if number <= event["round"]}
        return rounds

    @property
    def round(self):
        return max(self.chain(), default=0)

    def wait(self, timeout=TIMEOUT):
        until(lambda: self.status is not None, lambda: f"the end of {self.story()}", timeout)
        return self.status

    def finish(self, timeout=TIMEOUT):
        """Waits for a clean end, and returns the checksum of the final weights."""
        assert self.wait(timeout) == 0 and "Traceback" not in self.stderr, self.story()
        return self.wait_for("finished")["state"]

    def refusal(self):
        """Waits for the kind of end that a user's mistake gets, and returns its message."""
        assert self.wait() not in (0, None) and "Traceback" not in self.stderr, self.story()
        assert 0 < len(self.stderr) < 1000, self.story()
        return self.stderr

    def signal(self, number):
        """To the node and its network daemon."""
        with suppress(psutil.NoSuchProcess):
            for process in self.family():
                process.send_signal(number)

    def family(self):
        me = psutil.Process(self.pid)
        return [me, *me.children(recursive=True)]

    def kill(self):
        if self.status is None:
            self.signal(signal.SIGKILL)
            self.wait()


def small_run(rounds, **swarm):
    """A run file for tests of the network, whose model is too small to cost anything."""
    settings = {"token_cap": 64, "round_seconds": 1, "patience_seconds": 2, "checkpoint_every": 20} | swarm
    return (
        f"[run]\nrounds = {rounds}\n[data]\npath = {json.dumps(os.__file__)}\n"
        "[optimizer]\ncompression = 100\n"
        '[model]\npreset = "tiny"\nlayers = 1\nwidth = 64\nfeed_forward = 64\ncontext = 32\n[swarm]\n'
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    )


class Swarm:
    """On exit it ends every process that it started. Nodes listen on loopback unless in a namespace."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def start(self, module, *arguments, name="command", **options):
        process = Process(self.folder / f"{len(self.processes):03}-{name}", module, arguments, **options)
        self.processes.append(process)
        return process

    def _node(self, module, arguments, name, options):
        home = self.folder / name
        flags = ["--home", home, "--name", name, "--json", "--no-port-map"]
        if "--listen" not in arguments and not options.get("namespace"):
            flags += ["--listen", "127.0.0.1:0"]
        return self.start(module, arguments[0], *flags, *arguments[1:], name=name, home=home, **options)

    def host(self, run_file, *flags, name="host", **options):
        """`run_file` is a path, the text of one, or None."""
        if isinstance(run_file, str):
            text, run_file = run_file, self.folder / f"{name}.toml"
            run_file.write_text(text)
        return self._node(BOOTSTRAP, ["host", *filter(None, [run_file]), *flags], name, options)

    def peer(self, name, *arguments, **options):
        """The same name is the same home."""
        return self._node(PEER, ["join", "--device", "cpu", "--threads", "1", *arguments], name, options)

    def command(self, *arguments, module=PEER, **options):
        """Runs a command that must succeed."""
        process = self.start(module, *arguments, **options)
        assert process.wait() == 0, process.story()
        return process


def agreed_round(peers, after=0):
    """Waits for a round after `after` that all these peers built together and hold the same weights at."""
    everyone = {peer.peer_id for peer in peers}

    def found():
        assert all(peer.status is None for peer in peers), "\n".join(peer.story() for peer in peers)
        first, *others = [peer.chain() for peer in peers]
        for number, done in first.items():
            recent = [first.get(number - back, done)["contributors"] for back in range(4)]
            same = all(other.get(number, {}).get("state") == done["state"] for other in others)
            if number - 3 > after and same and everyone <= set().union(*recent):
                return number
        return None

    return until(found, lambda: "agreement among\n" + "\n".join(peer.story() for peer in peers))


def landed_updates(home):
    with closing(sqlite3.connect(home / "log.db")) as log:
        return {id_.hex() for (id_,) in log.execute("SELECT id FROM updates WHERE round IS NOT NULL")}
