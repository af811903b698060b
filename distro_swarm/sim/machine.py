"""One simulated computer: a disk that survives crashes, and a process that runs the real core."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Protocol

from ..core import chores, events, jobs
from ..core.config import Config
from ..core.core import Action, Core, WakeAt
from ..core.linking import Leave
from ..core.staging import Move
from ..ledger.chain import genesis
from ..ledger.changes import in_force
from ..ledger.tree import Switch
from ..net.neighbours import LinkAction
from ..net.pipeline.router import Pass
from ..node.worker.executor import Executor
from ..protocol import reports
from ..protocol.address import Address, Endpoint
from ..protocol.admission import Token
from ..protocol.identity import Identity
from ..protocol.manifest import Manifest, Rules
from ..store.blobs import BlobMissing
from ..store.log import Log
from .checks import Checks
from .clock import Clock
from .model import FIRST_STATE, History, MemoryBlobs, Model, put_weights, replay

SLOTS_ON_A_SHARD = 4
SAMPLE_TOKENS = 16
DATA_POLL_SECONDS = 0.25


class Wires(Protocol):
    def perform(self, machine: "Machine", action: LinkAction) -> None: ...

    def pump(self, machine: "Machine") -> None: ...

    def cut_all(self, machine: "Machine", *, silently: bool) -> None: ...


class Surroundings(Protocol):
    """What a machine uses of its world."""

    random: Random
    clock: Clock
    manifest: Manifest
    founder: Identity
    history: History
    weight_bytes: int
    machines: dict[bytes, "Machine"]

    @property
    def network(self) -> Wires: ...

    def trace(self, machine: "Machine | None", what: object) -> None: ...


@dataclass
class Hardware:
    batch_seconds: float = 1.0  # to reach the token cap
    apply_seconds: float = 0.02
    upload: float = 1e7  # bytes a second
    download: float = 1e8
    delay: float = 0.02  # one way, to the middle of the network
    loss: float = 0.0  # the chance that a message waits for a retransmission
    is_behind_nat: bool = False
    micro_batches: int = 8  # up to the token cap
    is_invited: bool = False  # to a run that admits by work


class Machine:
    is_honest = True

    def __init__(self, world: Surroundings, name: str, config: Config, hardware: Hardware) -> None:
        self.world, self.name, self.config, self.hardware = world, name, config, hardware
        self.random = Random(world.random.getrandbits(64))
        self.identity = Identity(self.random.randbytes(32))
        self.address = Address(Endpoint("192.0.2.1", 1), self.identity.key)
        rules = world.manifest.rules
        sample_seconds = hardware.batch_seconds * SAMPLE_TOKENS / rules.token_cap
        self.checks = Checks(world.manifest.id, self.identity.key, sample_seconds, self.random)
        if rules.invite_only or (rules.by_work and hardware.is_invited):
            token = Token.issue(world.manifest, world.founder, name, self.random.randbytes(32))
            self.config = replace(config, admission=config.admission or token.pass_for(self.identity.key))
        self.left_because: str | None = None
        self.log, self.blobs = Log(":memory:"), MemoryBlobs()
        self.log.start(genesis(world.manifest))
        self.core: Core | None = None
        self.model = Model(world.manifest, self.blobs, world.weight_bytes, world.history)
        self.executor = Executor(self.model, self.blobs)
        self.trained_on: set[bytes] = set()  # shards
        self.reports: list[tuple[float, reports.Report]] = []
        self.published: list[tuple[float, bytes]] = []  # when, and the payload's first bytes
        self.batches: list[tuple[jobs.Train, int]] = []  # with their samples, in a run that deals them
        self.has_finished = False
        self.round = 0  # of its head; a view for each look would slow the simulator
        self.busy_seconds = 0.0
        self.paused: list[Callable[[], None]] | None = None  # what waits for the pause to end
        self._clock_offset = 0.0
        self._wake_at = math.inf
        self._wrap_up = False

    @property
    def now(self) -> float:
        """Each machine's monotonic clock starts somewhere else."""
        return self.world.clock.now + self._clock_offset

    def start(self) -> None:
        if self.core is None and not self.has_finished:
            self._clock_offset, self._wake_at = self.random.uniform(0, 1e4), math.inf
            self.core = Core(
                self.world.manifest, self.identity, self.log, self.blobs, self.config, self.random, self.now
            )
            self.round = self.core.view().head.round
            self.handle(events.Reachable(() if self.hardware.is_behind_nat else (self.address,)))

    def crash(self, *, silently: bool = False) -> None:
        """A power cut is silent; a killed process has its connections closed for it."""
        self.core, self.paused = None, None
        self.world.network.cut_all(self, silently=silently)

    def pause(self) -> None:
        if self.core and self.paused is None:
            self.paused = []

    def resume(self) -> None:
        waiting, self.paused = self.paused or [], None
        for action in waiting:
            action()
        self.world.network.pump(self)

    def when_running(self, core: Core | None, action: Callable[..., None], *arguments: object) -> None:
        """Runs the action now or after a pause, unless the process that `core` belonged to has ended."""
        if core is None or core is not self.core:
            return
        if self.paused is None:
            action(*arguments)
        else:
            self.paused.append(lambda: self.when_running(core, action, *arguments))

    def later(self, seconds: float, action: Callable[..., None], *arguments: object) -> None:
        self.world.clock.after(seconds, self.when_running, self.core, action, *arguments)

    def handle(self, event: events.Event) -> None:
        assert self.core is not None
        for action in self.core.handle(event, self.now):
            self.perform(action)
        if self.has_finished or self.left_because:
            self.crash()
        else:
            self.world.network.pump(self)

    def _wake(self, planned: float) -> None:
        if planned == self._wake_at:
            self._wake_at = math.inf
            self.handle(events.Tick())

    def perform(self, action: Action) -> None:
        if isinstance(action, LinkAction):
            self.world.network.perform(self, action)
        elif isinstance(action, WakeAt):
            self._wake_at = action.at
            self.later(action.at - self.now + 1e-6, self._wake, action.at)
        elif isinstance(action, reports.Report):
            self.reports.append((self.world.clock.now, action))
            self.world.trace(self, action)
            self.has_finished |= isinstance(action, reports.Finished) and self.config.trains
        elif isinstance(action, Leave):
            self.left_because = action.reason
        elif isinstance(action, jobs.WrapUp):
            self._wrap_up = True
        elif isinstance(action, jobs.Train):
            self._wrap_up = False
            self.executor.begin(action)
            self._find_data(action, self.now + self._rules_of(action).round_seconds)
        elif isinstance(action, chores.Sync):
            self.log.sync()
            self.later(0, self.handle, chores.Synced())
        elif isinstance(action, chores.Recreate):
            put_weights(self.blobs, FIRST_STATE, self.world.weight_bytes)
            self.later(self.hardware.apply_seconds, self.handle, chores.Recreated(action.blob))
        elif isinstance(action, chores.Replay):
            seconds = self.hardware.apply_seconds * len(action.rounds)
            spare = Model(self.world.manifest, self.blobs, self.world.weight_bytes, self.world.history)
            self.later(seconds, lambda: self.handle(replay(Executor(spare, self.blobs), action)))
        elif isinstance(action, chores.GetShard):
            self.later(0, self.handle, chores.GotShard(action.shard.blob, "The simulator has no web."))
        elif isinstance(action, Pass | Move):
            raise ValueError("sim/pipelines.py simulates stages")
        elif isinstance(action, Switch):
            self.round = action.start.round + len(action.added)
        else:
            self.later(self.hardware.apply_seconds, lambda: self.handle(self.executor.perform(action)))

    def _rules_of(self, job: jobs.Train) -> Rules:
        return in_force(job.standing, self.world.manifest.rules)

    def _find_data(self, job: jobs.Train, deadline: float) -> None:
        """As a real sampler does: waits for its shard while that is coming, and else takes any other."""
        assert self.core is not None
        if shards := self.world.manifest.shards:
            wanted = shards[(self.identity.key[0] + job.slot // SLOTS_ON_A_SHARD) % len(shards)]
            self.later(0, self.handle, events.ShardsNeeded((wanted,)))
            if not (self.blobs.has(wanted) or wanted in self.core.view().stalled):
                self.later(DATA_POLL_SECONDS, self._find_data, job, deadline)
                return
            if not (shard := next(filter(self.blobs.has, (wanted, *shards)), None)):
                self.later(0, self.handle, self.executor.finish(partial(_lack, wanted)))
                return
            self.trained_on.add(shard)
        self._train(job, 0, deadline)

    def _train(self, job: jobs.Train, done: int, deadline: float) -> None:
        parts = self.hardware.micro_batches
        if done == 0 or not (done == parts or self._wrap_up or self.now >= deadline):
            seconds = self.hardware.batch_seconds / parts * self.random.uniform(0.9, 1.1)
            self.busy_seconds += seconds
            self.later(seconds, self._train, job, done + 1, deadline)
        else:
            trained = self.compute(job, max(1, self._rules_of(job).token_cap * done // parts))
            self.published += [(self.world.clock.now, trained.payload[:32])] * (not job.is_trial)
            self.batches += [(job, trained.samples)] * bool(job.hand)
            self.handle(trained)

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        size = job.payload_bytes or self.world.manifest.payload_bytes
        payload = self.random.randbytes(37) * (size // 37 + 1)  # its pieces all differ
        trained = jobs.Trained(payload[:size], tokens, 1.0, samples=-(-tokens // SAMPLE_TOKENS))
        return self.checks.after_batch(job, trained) if self.world.manifest.rules.receipt_tokens else trained


def _lack(shard: bytes) -> jobs.Outcome:
    raise BlobMissing(shard)
