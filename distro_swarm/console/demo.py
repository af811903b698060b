"""The demo's swarm: real node processes on loopback, watched through their JSON events."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..dashboard.baseline import dense_bytes, gradient_bytes
from ..protocol import reports
from ..protocol.errors import UserError
from .traffic import compared
from .units import size

PROMPT = "def "
SAMPLE_TOKENS = 300
STOP_SECONDS = 10
_FROM_THE_HOST = (reports.Joined, reports.Progress, reports.Notice)
_FROM_A_PEER = (
    reports.Published,  # the all-in ratio counts rounds from the first of these
    reports.RoundDone,
    reports.Reorg,
    reports.HeldOut,
    reports.Linked,
    reports.Finished,
)

Events = queue.SimpleQueue[tuple["_Child", reports.Report | None]]


@dataclass
class DemoResult:
    first_loss: float
    held_out_loss: float
    payload_bytes: int
    gradient_bytes: int  # the same updates as bf16 gradients
    sent: int  # by all trainers
    received: int
    dense_bytes: int  # the baseline for those two together
    states: list[str]
    replicas_match: bool
    sample: str

    def describe_traffic(self) -> str:
        update = compared(self.gradient_bytes, self.payload_bytes, "smaller", "larger")
        return (
            f"Updates         {size(self.payload_bytes)} "
            f"instead of {size(self.gradient_bytes)} of gradients: {update}\n"
            f"All traffic     {size(self.sent)} sent and {size(self.received)} received by peers, "
            f"instead of {size(self.dense_bytes)}: {compared(self.dense_bytes, self.sent + self.received)}\n"
            "                (against one bf16 gradient each way, for each peer in each round)"
        )


def unconfigured() -> dict[str, str]:
    """An environment in which the user's settings for real runs do not apply."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("DISTRO_")}
    return others | {"DISTRO_CONFIG": os.devnull}


class _Child:
    def __init__(self, home: Path, module: str, arguments: list[str], events: Events) -> None:
        self.home = home
        self.last_round: reports.RoundDone | None = None
        self.state: str | None = None
        self._errors = home.with_suffix(".log")
        flags = ["--home", str(home), "--name", home.name, "--listen", "127.0.0.1:0", "--json"]
        with self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=unconfigured(),
            )
        threading.Thread(target=self._read, args=(events,), daemon=True).start()

    def _read(self, events: Events) -> None:
        for line in self._process.stdout or ():
            with suppress(msgspec.DecodeError):
                events.put((self, reports.decode_report(line)))
        events.put((self, None))

    def failure(self) -> UserError:
        said = " ".join(self._errors.read_text(errors="replace").splitlines()[-2:])
        return UserError(
            f"The demo's {self.home.name} stopped early.", said or "Is this machine out of memory?"
        )

    def terminate(self) -> None:
        self._process.terminate()

    def reap(self) -> None:
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _write_run_file(path: Path, peers: int, rounds: int) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f'[run]\nname = "demo"\nrounds = {rounds}\n[model]\npreset = "tiny"\n'
            f"[swarm]\nmin_peers = {peers}\n"
        )
    except OSError as error:
        raise UserError(
            f"Cannot write to {path.parent}: {error.strerror}.", "Choose another --home."
        ) from None


def run_demo(
    folder: Path, peers: int, rounds: int, log_level: str, report: Callable[[reports.Report], None]
) -> DemoResult:
    _write_run_file(run_file := folder / "demo.toml", peers, rounds)
    events: Events = queue.SimpleQueue()
    trainers: list[_Child] = []
    first_loss = 0.0
    with ExitStack() as reaping, ExitStack() as stopping:

        def start(name: str, module: str, *arguments: str) -> _Child:
            child = _Child(folder / name, module, [*arguments, "--log-level", log_level], events)
            reaping.callback(child.reap)
            stopping.callback(child.terminate)
            return child

        host = start("bootstrap", "distro_bootstrap.main", "host", str(run_file))
        while not (trainers and all(trainer.state for trainer in trainers)):
            child, event = events.get()
            match event:
                case None if not child.state:
                    raise child.failure()
                case reports.Listening() if child is host:
                    report(event)
                    join = ("distro_peer.main", "join", event.address, "--device", "cpu")
                    trainers = [start(f"peer-{number}", *join) for number in range(1, peers + 1)]
                case reports.RoundDone():
                    child.last_round = event
                    first_loss = event.loss if event.round == 1 else first_loss
                case reports.Finished():
                    child.state = event.state
            is_shown = child is host or child in trainers[:1]
            if event and is_shown and isinstance(event, _FROM_THE_HOST if child is host else _FROM_A_PEER):
                report(event)
    return _sum_up(trainers, first_loss)


def _sum_up(trainers: list[_Child], first_loss: float) -> DemoResult:
    from ..node.replay import open_newest

    learner, _ = open_newest(trainers[0].home)
    last = [trainer.last_round for trainer in trainers if trainer.last_round]
    states = [trainer.state or "" for trainer in trainers]
    return DemoResult(
        first_loss=first_loss,
        held_out_loss=learner.held_out_loss() or last[0].loss,
        payload_bytes=last[0].updates * learner.manifest.payload_bytes,
        gradient_bytes=last[0].updates * gradient_bytes(learner.manifest.parameters),
        sent=sum(done.sent for done in last),
        received=sum(done.received for done in last),
        dense_bytes=dense_bytes(learner.manifest.parameters, sum(done.round for done in last)),
        states=states,
        replicas_match=set(states) == {learner.checksum().hex()},
        sample=PROMPT + learner.generate(PROMPT, SAMPLE_TOKENS),
    )
