"""A swarm as the optimizer of an existing PyTorch loop. docs/own-task.md shows how to use it."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ..core import jobs
from ..core.events import Ordered
from ..ledger.standing import last_round
from ..optim import Recipe
from ..protocol import reports
from ..protocol.address import parse_addresses, parse_endpoint
from ..protocol.admission import Token
from ..protocol.errors import FormatError, UserError
from ..protocol.manifest import Rules
from ..protocol.release import FIRST_RELEASE
from ..protocol.text import printable
from ..store.blobs import BlobMissing
from ..store.files import write_atomically
from ..store.home import Home, open_home
from ..store.issuer import Issuer
from ..train.loops.buffers import read_own_buffers
from ..train.loops.models import default_recipe, device_of, grouped, loop_rules, model_holding, with_groups
from ..train.loops.replica import LoopReplica
from ..train.prepare import assemble
from ..train.runfile.rules import with_checkpoints
from ..train.spec import LoopSpec, TaskSpec
from .background import BackgroundNode, Reporter
from .launch import Network
from .scripted_rates import ScriptedRates
from .worker.executor import Executor

DEFAULT_HOME = "~/.distro-swarm/loop"

Parameters = dict[str, nn.Parameter]


def _print_essentials(report: reports.Report) -> None:
    if isinstance(report, reports.Listening):
        print(f"Others join by running this script with DISTRO_JOIN={report.address}", file=sys.stderr)
    elif isinstance(report, reports.Notice):
        print(printable(report.message), file=sys.stderr)


def _found(
    home: Home, model: nn.Module, parameters: Parameters, rules: Rules, recipe: Recipe, *, has_own_rate: bool
) -> None:
    if home.manifest is None:
        if problem := home.lost_manifest():
            raise problem
        manifest = assemble(
            "loop", rules, TaskSpec(LoopSpec()), recipe, model, home.blobs, parameters=parameters
        )
        home.blobs.sync()  # until a peer joins, this is the only copy
        home.adopt(home.run_key().sign(manifest))
        return
    if home.manifest.release > FIRST_RELEASE:
        rules = with_checkpoints(rules, home.manifest.parameters, home.manifest.payload_bytes)
    founded = Recipe.from_wire(home.manifest.optimizer)  # a run keeps the defaults of its own release
    lr = recipe.lr if has_own_rate else founded.lr
    recipe = msgspec.structs.replace(
        recipe, lr=lr, least_warmup=founded.least_warmup, follows_swarm=founded.follows_swarm
    )
    if (home.manifest.rules, founded) != (rules, recipe):
        raise UserError(
            f"{home.folder} already holds a run with other settings.",
            "To start a new run, set DISTRO_HOME, or home=, to a new folder.",
        )


class SwarmOptimizer(torch.optim.Optimizer):
    """Trains a model together with everyone else who runs the same script.

    It takes the model, its parameters or groups of them. With no address to `join` it starts a run from the
    model's weights, or goes back to the one in `home`. A joiner gets its weights and all settings from the
    swarm. The weights change only inside this constructor, `step` and `close`. `join`, `home`, `listen` and
    `invite` default to the environment's DISTRO_JOIN, DISTRO_HOME, DISTRO_LISTEN and DISTRO_INVITE. `swarm`
    takes the keys of a run file's [swarm], where a token is one `step`. `report` is called, mostly on another
    thread, with each event that `--json` would print.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT | None = None,
        join: str | None = None,
        *,
        model: nn.Module | None = None,
        rounds: int = 1_000,
        lr: float | None = None,
        weight_decay: float | None = None,
        compression: float | None = None,
        finetuning: bool = False,
        home: Path | str | None = None,
        listen: str | None = None,
        invite: str | None = None,
        port_map: bool = True,
        report: Reporter = _print_essentials,
        **swarm: Any,
    ) -> None:
        self._replica: tuple[LoopReplica, Executor] | None = None
        self._is_joined = self._has_standing = False
        model = params if isinstance(params, nn.Module) else model
        if params is None or isinstance(params, nn.Module):
            if model is None:
                raise UserError("SwarmOptimizer has nothing to train.", "Pass the model, or its parameters.")
            params = model.parameters()
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        groups = self.param_groups
        has_own_rate = any(group["lr"] is not None for group in groups)
        self._model = model = (
            model_holding([one for group in groups for one in group["params"]]) if model is None else model
        )
        self._parameters = parameters = grouped(model, groups)
        device_of(parameters)
        rules = loop_rules(model, rounds, swarm)
        recipe = default_recipe(
            model, finetuning, {"lr": lr, "weight_decay": weight_decay, "compression": compression}
        )
        for group in (self.defaults, *groups):
            group.update({key: getattr(recipe, key) for key in ("lr", "weight_decay") if group[key] is None})
        recipe = with_groups(recipe, parameters, groups)
        join, listen, invite, home = (
            given or os.environ.get(f"DISTRO_{name}")
            for given, name in (
                (join, "JOIN"),
                (listen, "LISTEN"),
                (invite, "INVITE"),
                (home and str(home), "HOME"),
            )
        )
        network = Network(
            seeds=tuple(parse_addresses([join])) if join else (),
            listen=parse_endpoint(listen, "listen") if listen else None,
            port_map=port_map,
            token=Token.from_text(invite) if invite else None,
        )
        self.finished = False  # the run is over, or this peer has left it
        self.round = 0  # the last one applied here
        self._deadline, self._steps, self._slot = 0.0, 0, 0
        self._loss: Tensor | float = 0.0
        self._last_buffers: bytes | None = None  # once this peer has left
        self._node = BackgroundNode(
            Path(home or DEFAULT_HOME),
            network,
            lambda opened: (
                None if join else _found(opened, model, parameters, rules, recipe, has_own_rate=has_own_rate)
            ),
            self._noting_rounds(report),
        )
        self._is_joined = True
        atexit.register(self.close)
        self._follow_swarm()
        is_new = not join and not self.round and self._node.manifest.can_change and self._node.home.is_founder
        self._rates = ScriptedRates(
            self, recipe if has_own_rate else None, self._order if is_new else None, report
        )

    def _noting_rounds(self, report: Reporter) -> Reporter:
        def noting(event: reports.Report) -> None:
            if isinstance(event, reports.RoundDone | reports.Finished):
                self.round = event.round
            report(event)

        return noting

    def _order(self, **changes: Any) -> None:
        with open_home(self._node.home.folder, writing=False) as home, (issuer := Issuer(home)).lock:
            self._node.deliver(Ordered((issuer.order("set", **changes),)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_joined:
            raise UserError("A run trains the same parameters to its end.", "Give every group at the start.")
        super().add_param_group(param_group)

    def note_loss(self, loss: Tensor | float) -> None:
        """Adds to the loss that the next `step` tells the swarm."""
        self._loss += loss.detach().float().reshape(()) if isinstance(loss, Tensor) else float(loss)

    def step(  # type: ignore[override]
        self, loss: Tensor | float | Callable[[], Any] | None = None, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Takes the gradients. When they complete an update, sends it and waits for the next round.

        The loss is only for people to watch. A closure's is returned.
        """
        closure, loss = (loss, None) if callable(loss) else (closure, loss)
        with torch.enable_grad():
            returned = closure() if closure else None
        for one in (loss, returned):
            self.note_loss(0.0 if one is None else one)
        noted, self._loss = self._loss, 0.0
        if self._replica is None:
            return returned
        replica, node = self._replica[0], self._node
        if self._last_buffers is not None:
            replica.buffers.adopt(self._last_buffers)  # which the script's forward pass has just changed
            return returned
        self._rates.before_step(replica, self.round)
        replica.take_gradients(noted)
        self._steps, cap = self._steps + 1, replica.rules.token_cap
        if replica.steps >= cap or node.wants_update.is_set() or time.monotonic() >= self._deadline:
            self._send()
        if self._steps == replica.rounds * cap and replica.rounds - self._slot < replica.rules.staleness:
            while not self.finished:  # a script that counts its steps ends here, and some were lost
                replica.take_gradients(0.0)
                self._send()
        return returned

    def _send(self) -> None:
        assert self._replica is not None
        replica, executor = self._replica
        self._node.deliver(
            executor.finish(lambda: jobs.Trained(*replica.end(), buffers=replica.buffers.encode()))
        )
        self._follow_swarm()

    def state_dict(self) -> dict[str, Any]:
        """With this peer's momentum, which its home keeps too."""
        momentum = self._replica[0].compressor.state_dict() if self._replica else {}
        return super().state_dict() | {"run": self._node.manifest.id.hex(), "momentum": momentum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("run") != self._node.manifest.id.hex():
            raise UserError("This optimizer state is not from this run.", "Load only the model's weights.")
        super().load_state_dict(state_dict)
        if self._replica:
            self._replica[0].compressor.load_state_dict(state_dict["momentum"])

    def close(self) -> None:
        """Leaves the run, with the agreed weights in the model. It also happens when the script ends."""
        if self.finished:
            return
        self.finished = True
        atexit.unregister(self.close)
        try:
            if self._replica:
                replica = self._replica[0]
                replica.abandon()
                if self.round >= replica.rounds and replica.standing.buffers:
                    replica.buffers.adopt(replica.standing.buffers)
                self._last_buffers = replica.buffers.encode()
                with suppress(OSError):  # what was last saved stays
                    self._save(replica)
        finally:
            self._node.leave()

    def _save(self, replica: LoopReplica) -> None:
        replica.save_momentum(self._node.home.momentum_path)
        if not replica.manifest.can_change:
            write_atomically(self._node.home.buffers_path, replica.buffers.encode())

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
        if isinstance(job, jobs.Measure | jobs.Train):
            is_first, replica.standing = not self._has_standing, job.standing
            replica.rounds, self._has_standing = last_round(job.standing, replica.manifest.rules), True
            if job.standing.buffers and (is_first or isinstance(job, jobs.Measure)):
                replica.buffers.adopt(job.standing.buffers)
        if not isinstance(job, jobs.Train):
            if isinstance(job, jobs.Save):
                with suppress(PermissionError):  # on Windows, a backup may have the last one open
                    self._save(replica)
            node.deliver(executor.perform(job))
            return False
        executor.begin(job)
        replica.begin(job.slot)
        self._slot, self._deadline = job.slot, time.monotonic() + replica.rules.round_seconds
        return True

    def _open(self) -> tuple[LoopReplica, Executor]:
        node = self._node
        replica = LoopReplica(node.manifest, node.blobs, self._model, self._parameters)
        replica.load_momentum(node.home.momentum_path)
        replica.buffers.adopt(read_own_buffers(node.home))
        return replica, Executor(replica, node.blobs.store)
