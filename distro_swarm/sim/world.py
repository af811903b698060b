"""A simulated run, and the promises that it is checked against."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from random import Random
from typing import Any

from ..core.config import Config
from ..core.events import Ordered
from ..core.view import View
from ..net.catch_up import Weights
from ..protocol.data import Catalog, DataSource, Part, Shard
from ..protocol.identity import Identity
from ..protocol.manifest import Manifest, Rules
from ..protocol.origin import Origin
from ..protocol.reports import RoundDone
from ..protocol.standing import Order, OrderKind
from ..store.blobs import BlobStore
from .clock import Clock
from .machine import SAMPLE_TOKENS, Hardware, Machine
from .model import FIRST_STATE, History, MemoryBlobs, put_weights
from .network import Network

SHARD_BYTES = 2_000
WITHOUT_WEIGHTS = (Weights.ARCHIVING, Weights.FETCHING, Weights.MISSING, Weights.DOUBTED)


class BrokenPromise(AssertionError):
    pass


class World:
    def __init__(
        self,
        seed: int,
        rules: Rules,
        *,
        payload_bytes: int = 200,
        weight_bytes: int = 1_000,
        shards: int = 0,
        sources: Mapping[str, int] = {},  # their samples
        is_seeded: bool = False,
        print_trace: Callable[[str], None] | None = None,
    ) -> None:
        self.random, self.clock = Random(seed), Clock()
        self.weight_bytes, self._print_trace = weight_bytes, print_trace
        self.history: History = {}
        self._shards = [Random(number).randbytes(SHARD_BYTES) for number in range(shards)]
        self._sources = sources
        self.machines: dict[bytes, Machine] = {}
        self.network = Network(self.clock, self.random, self.machines)
        self.founder = Identity(self.random.randbytes(32))
        weights = put_weights(MemoryBlobs(), FIRST_STATE, weight_bytes)
        self.manifest = self.founder.sign(
            Manifest(
                name="simulation",
                nonce=self.random.randbytes(32),
                rules=rules,
                task={},
                optimizer={},
                parameters=max(1, weight_bytes // 4),
                payload_bytes=payload_bytes,
                weights=weights,
                assets=(),
                shards=tuple(map(MemoryBlobs().put, self._shards)),
                shard_bytes=shards * SHARD_BYTES,
                origins=(Origin(weights, ()),) * is_seeded,
                sources=tuple(self.source(*one, MemoryBlobs()) for one in sources.items()),
            )
        )
        self.orders = 0
        self._moved: dict[Machine, tuple[bytes, float]] = {}

    @staticmethod
    def source(name: str, samples: int, blobs: BlobStore, version: int = 0) -> DataSource:
        """One shard, which stands for any number."""
        shard = Shard(blobs.put(Random(f"{name}{version}").randbytes(SHARD_BYTES)), samples)
        part = Part(
            version, blobs.put(Catalog((shard,)).encode()), samples, SAMPLE_TOKENS * samples, SHARD_BYTES, 1
        )
        return DataSource(name, 1.0, None, (part,), samples)

    def add(
        self,
        hardware: Hardware | None = None,
        *,
        trains: bool = True,
        via: list[Machine] | None = None,
        kind: type[Machine] = Machine,
        config: Config | None = None,
    ) -> Machine:
        """Starts a machine. The first hosts the run; the rest join through it unless told otherwise."""
        seeds = tuple(machine.address for machine in via or list(self.machines.values())[:1])
        name = f"{'peer' if trains else 'bootstrap'}-{len(self.machines)}"
        config = replace(config or Config(trains, hub=not trains), trains=trains, seeds=seeds)
        machine = kind(self, name, config, hardware or Hardware())
        if not self.machines:
            put_weights(machine.blobs, FIRST_STATE, self.weight_bytes)
            for shard in self._shards:
                machine.blobs.put(shard)
            for name, samples in self._sources.items():
                self.source(name, samples, machine.blobs)
        self.machines[machine.identity.key] = machine
        machine.start()
        return machine

    def order(self, kind: OrderKind, rounds: int = 0, target: bytes | None = None, **changes: Any) -> None:
        """Hands the host's next order to the first machine that is running."""
        self.orders += 1
        order = self.founder.sign(Order(self.manifest.id, self.orders, kind, rounds, target, **changes))
        self.running[0].handle(Ordered((order,)))

    def trace(self, machine: Machine | None, what: object) -> None:
        if self._print_trace:
            self._print_trace(f"{self.clock.now:8.3f} {machine.name if machine else '':12} {what!s:.150}")

    @property
    def running(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.core and machine.is_honest]

    @property
    def round(self) -> int:
        return max((machine.round for machine in self.running), default=0)

    def run(self, until: Callable[[], bool], limit_seconds: float = 3_600) -> None:
        deadline = self.clock.now + limit_seconds
        while not until():
            if self.clock.now > deadline:
                raise BrokenPromise(
                    f"nothing came of {limit_seconds:.0f} s; the run is at round {self.round}"
                )
            self.clock.run_until(self.clock.now + 0.5)
            self._check_progress()

    def run_for(self, seconds: float) -> None:
        end = self.clock.now + seconds
        self.run(lambda: self.clock.now >= end, seconds + 1)

    def _check_progress(self) -> None:
        """A running trainer that holds weights sees its head move, unless it is downloading a better one."""
        rules, now = self.manifest.rules, self.clock.now
        for machine in self.machines.values():
            view = (
                machine.core.view() if machine.core and machine.is_honest and machine.paused is None else None
            )
            if machine.log.stored_bytes > machine.config.log_limit:
                raise BrokenPromise(
                    f"{machine.name}'s log takes {machine.log.stored_bytes} bytes, over its limit"
                )
            if view and (view.position is None) != (view.catch_up.weights in WITHOUT_WEIGHTS):
                raise BrokenPromise(f"{machine.name} wrongly takes its weights to be {view.catch_up.weights}")
            if not (view and view.position):
                self._moved.pop(machine, None)
                continue
            head = view.head
            is_excused = (
                head.is_last(rules) or head.standing.paused or (head.round == 0 and rules.min_peers > 1)
            )
            shards = sum(map(machine.blobs.has, self.manifest.shards))
            is_excused |= (bool(self._shards) and not shards) or self._lacks_rollback(view)
            if (shards - 2) * SHARD_BYTES > machine.config.shard_bytes:  # it may keep those in use
                raise BrokenPromise(f"{machine.name} holds {shards} shards, more than its cache allows")
            tip, since = self._moved.get(machine, (b"", now))
            if tip != head.id or is_excused or view.is_jumping:
                self._moved[machine] = head.id, now
            elif now - since > 4 * view.rules.patience_seconds + 2 * machine.hardware.batch_seconds:
                raise BrokenPromise(
                    f"{machine.name} has been stuck at round {head.round} since {since:.1f} s"
                )

    @staticmethod
    def _lacks_rollback(view: View) -> bool:
        standing = view.head.standing
        is_before = view.position is not None and view.position.block.round < standing.rolled_back_at
        return is_before and view.awaits_rollback

    def finish(self, limit_seconds: float = 3_600) -> list[bytes]:
        """Runs to the end and checks the outcome. Returns the payloads that the final weights are made of."""
        self.run(lambda: not any(machine.config.trains for machine in self.running), limit_seconds)
        finished = [one for one in self.machines.values() if one.has_finished and one.is_honest]
        tips = {
            one.log.recent_chain(self.manifest.rules)[-1].id: one.name for one in (*finished, *self.running)
        }
        if len(tips) != 1 or not finished:
            raise BrokenPromise(
                f"{len(finished)} peers finished, and the chains of {list(tips.values())} differ"
            )
        states = {machine.model.state: machine.name for machine in finished}
        if len(states) != 1:
            raise BrokenPromise(f"the weights of {list(states.values())} differ")
        state, applied = next(iter(states)), []
        for bootstrap in self.running:
            self.run(lambda one=bootstrap: self._holds(one, state), 10 * self.manifest.rules.patience_seconds)  # type: ignore[misc]
        last = finished[0].log.last_round
        has_rollback = finished[0].log.standing_at(last).rollback is not None
        for round_ in range(last, 0, -1):
            if has_rollback and state == FIRST_STATE:
                break
            if state not in self.history:
                raise BrokenPromise(f"the weights at round {round_} do not follow from the log")
            state, payloads = self.history[state]
            applied += payloads
        if state != FIRST_STATE or len(set(applied)) != len(applied):
            raise BrokenPromise("an update or a round was applied twice")
        return applied

    def _holds(self, bootstrap: Machine, state: bytes) -> bool:
        """Whether it has the final weights, or has no checkpoint to work them out from."""
        view = bootstrap.core.view() if bootstrap.core else None
        usable = (
            [one for one in view.checkpoints if bootstrap.log.round_of(one.seal) is not None] if view else []
        )
        return not usable or any(bootstrap.blobs.read(one.weights)[:32] == state for one in usable)


def share_landed(machines: list[Machine], applied: list[bytes]) -> float:
    """Of the updates published before the last round but one was sealed: all of those had time to land."""
    times = [
        {one.round: at for at, one in machine.reports if isinstance(one, RoundDone)}
        for machine in machines[0].world.machines.values()
        if machine.is_honest and machine.has_finished
    ]
    last = max(max(rounds, default=0) for rounds in times)
    cutoff = min(at for rounds in times for number, at in rounds.items() if number >= last - 1)
    names = {name for machine in machines for at, name in machine.published if at <= cutoff}
    return len(names.intersection(applied)) / len(names)
