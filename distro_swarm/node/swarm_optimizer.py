"""A swarm as the optimizer of an existing PyTorch loop. docs/own-task.md shows how to use it."""

import asyncio
import atexit
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor, nn

from ..core import jobs
from ..core.config import Config
from ..net.pipeline.router import Pass
from ..optim import Recipe
from ..protocol import reports
from ..protocol.address import parse_addresses, parse_endpoint
from ..protocol.errors import FormatError, UserError
from ..protocol.manifest import Manifest, Rules
from ..protocol.release import FIRST_RELEASE
from ..protocol.text import printable
from ..store.blobs import BlobMissing
from ..store.home import Home, open_home
from ..train.loop import LoopReplica, check_is_loop, device_of, loop_settings
from ..train.prepare import assemble
from ..train.runfile.rules import with_checkpoints
from ..train.spec import LoopSpec, TaskSpec
from ..transport import loop as event_loop
from .launch import Network, build_node
from .worker.executor import Executor
from .worker.interface import Deliver, SwarmBlobs

DEFAULT_HOME = "~/.distro-swarm/loop"

Reporter = Callable[[reports.Report], None]


def _print_essentials(report: reports.Report) -> None:
    if isinstance(report, reports.Listening):
        print(f"Others join by running this script with DISTRO_JOIN={report.address}", file=sys.stderr)
    elif isinstance(report, reports.Notice):
        print(printable(report.message), file=sys.stderr)


class _BackgroundNode:
    """A node in a thread of its own. As that node's `Worker`, it leaves the jobs to the script's thread."""

    def __init__(
        self, folder: Path, network: Network, found: Callable[[Home], None], report: Reporter
    ) -> None:
        self.wants_update = threading.Event()
        self._jobs: queue.SimpleQueue[jobs.Job | BaseException | None] = queue.SimpleQueue()
        self._leave = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(folder, network, found, report), name="swarm", daemon=True
        )
        self._thread.start()

    def _run(self, folder: Path, network: Network, found: Callable[[Home], None], report: Reporter) -> None:
        async def until_told_to_leave(home: Home) -> None:
            node = build_node(home, network, Config(trains=True, seeds=network.seeds), self, report)
            running = asyncio.create_task(node.run())
            while not (running.done() or self._leave.is_set()):
                await asyncio.wait([running], timeout=0.1)
            node.stop()
            await running

        try:
            with open_home(folder) as home:
                self.momentum_path = home.momentum_path
                found(home)
                event_loop.run(until_told_to_leave(home))
        except BaseException as error:
            self._jobs.put(error)
        self._jobs.put(None)

    def next_job(self) -> jobs.Job | None:
        """None once the run is over. Raises what stopped the node."""
        if isinstance(job := self._jobs.get(), BaseException):
            raise job
        return job

    def leave(self) -> None:
        self._leave.set()
        self._thread.join()

    def start(self, manifest: Manifest, blobs: SwarmBlobs, deliver: Deliver, stage: int) -> None:
        check_is_loop(manifest)
        self.manifest, self.blobs, self.deliver = manifest, blobs, deliver

    def submit(self, job: jobs.Job | Pass) -> None:
        assert not isinstance(job, Pass)
        self.wants_update.clear()
        self._jobs.put(job)

    def wrap_up(self) -> None:
        self.wants_update.set()

    def close(self) -> None:
        """The script's thread holds all that there is to put away."""


def _found(home: Home, model: nn.Module, rules: Rules, recipe: Recipe, *, has_own_rate: bool) -> None:
    if home.manifest is None:
        if problem := home.lost_manifest():
            raise problem
        manifest = assemble("loop", rules, TaskSpec(LoopSpec()), recipe, model, home.blobs)
        home.blobs.sync()  # until a peer joins, this is the only copy
        home.adopt(home.run_key().sign(manifest))
        return
    if home.manifest.release > FIRST_RELEASE:
        rules = with_checkpoints(rules, home.manifest.parameters, home.manifest.payload_bytes)
    founded = Recipe.from_wire(home.manifest.optimizer)  # a run keeps the defaults of its own release
    lr = recipe.lr if has_own_rate else founded.lr
    recipe = msgspec.structs.replace(recipe, lr=lr, least_warmup=founded.least_warmup)
    if (home.manifest.rules, founded) != (rules, recipe):
        raise UserError(
            f"{home.folder} already holds a run with other settings.",
            "To start a new run, set DISTRO_HOME, or home=, to a new folder.",
        )


class SwarmOptimizer:
    """Trains `model` together with everyone else who runs the same script.

    With no address to `join` it starts a run from the model's weights, or goes back to the one in `home`.
    A joiner gets its weights and all settings from the swarm. The weights change only inside this
    constructor, `step` and `close`. `join`, `home` and `listen` default to the environment's DISTRO_JOIN,
    DISTRO_HOME and DISTRO_LISTEN. `swarm` takes the keys of a run file's [swarm], where a token is one
    `step`. `report` is called, on another thread, with each event that `--json` would print.
    """

    def __init__(
        self,
        model: nn.Module,
        join: str | None = None,
        *,
        rounds: int = 1_000,
        lr: float | None = None,
        weight_decay: float | None = None,
        compression: float | None = None,
        finetuning: bool = False,
        home: Path | str | None = None,
        listen: str | None = None,
        port_map: bool = True,
        report: Reporter = _print_essentials,
        **swarm: Any,
    ) -> None:
        device_of(model)
        optimizer = {"lr": lr, "weight_decay": weight_decay, "compression": compression}
        rules, recipe = loop_settings(model, rounds, finetuning, optimizer, swarm)
        join, listen = join or os.environ.get("DISTRO_JOIN"), listen or os.environ.get("DISTRO_LISTEN")
        network = Network(
            seeds=tuple(parse_addresses([join])) if join else (),
            listen=parse_endpoint(listen, "listen") if listen else None,
            port_map=port_map,
        )
        self.finished = False  # the run is over, or this peer has left it
        self.round = 0  # the last one applied here
        self._model = model
        self._replica: tuple[LoopReplica, Executor] | None = None
        self._deadline = 0.0
        self._node = _BackgroundNode(
            Path(home or os.environ.get("DISTRO_HOME") or DEFAULT_HOME),
            network,
            lambda opened: (
                None if join else _found(opened, model, rules, recipe, has_own_rate=lr is not None)
            ),
            self._noting_rounds(report),
        )
        atexit.register(self.close)
        self._follow_swarm()

    def _noting_rounds(self, report: Reporter) -> Reporter:
        def noting(event: reports.Report) -> None:
            if isinstance(event, reports.RoundDone | reports.Finished):
                self.round = event.round
            report(event)

        return noting

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.zero_grad(set_to_none)

    def step(self, loss: Tensor | float) -> None:
        """Takes the gradients. When they complete an update, sends it and waits for the next round."""
        if self.finished or self._replica is None:
            return
        (replica, executor), node = self._replica, self._node
        replica.take_gradients(loss.detach().float().reshape(()) if isinstance(loss, Tensor) else float(loss))
        is_full = replica.steps >= replica.rules.token_cap
        if is_full or node.wants_update.is_set() or time.monotonic() >= self._deadline:
            node.deliver(executor.finish(lambda: jobs.Trained(*replica.end())))
            self._follow_swarm()

    def close(self) -> None:
        """Leaves the run, with the agreed weights in the model. It also happens when the script ends."""
        if self.finished:
            return
        self.finished = True
        atexit.unregister(self.close)
        if self._replica:
            self._replica[0].abandon()
            with suppress(OSError):  # the last saved momentum stays
                self._replica[0].save_momentum(self._node.momentum_path)
        self._node.leave()

    def _follow_swarm(self) -> None:
        """Does the node's jobs until it wants gradients, or the run is over."""
        is_training = False
        try:
            while not is_training and (job := self._node.next_job()):
                is_training = self._perform(job)
        except FormatError as error:
            raise UserError(
                f"This script's model is not the run's: {error}.", "Use the same script as the run's author."
            ) from None
        finally:
            if not is_training:
                self.close()

    def _perform(self, job: jobs.Job) -> bool:
        node = self._node
        try:
            replica, executor = self._replica = self._replica or self._open()
        except BlobMissing as error:
            node.deliver(jobs.Unreadable(error.blob))
            return False
        if not isinstance(job, jobs.Train):
            if isinstance(job, jobs.Save):
                with suppress(PermissionError):  # on Windows, a backup may have the last one open
                    replica.save_momentum(node.momentum_path)
            node.deliver(executor.perform(job))
            return False
        executor.begin(job)
        replica.begin(job.slot)
        self._deadline = time.monotonic() + replica.rules.round_seconds
        return True

    def _open(self) -> tuple[LoopReplica, Executor]:
        replica = LoopReplica(self._node.manifest, self._node.blobs, self._model)
        replica.load_momentum(self._node.momentum_path)
        return replica, Executor(replica, self._node.blobs.store)
