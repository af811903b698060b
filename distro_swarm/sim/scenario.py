"""From a seed to a run with random machines and faults, played to its end and checked."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from ..core.config import Config
from ..protocol.codec import digest
from ..protocol.limits import CHUNK_BYTES, PIECE_BYTES
from ..protocol.manifest import Rules
from ..protocol.reports import Notice
from ..store.log import stored_bytes
from .faulty import Withholder
from .host import give_an_order
from .machine import Hardware, Machine
from .world import SHARD_BYTES, BrokenPromise, World, share_landed

CALM_ROUNDS = 16  # nothing is final, so a split must heal before its sides finish
CHAOS_LIMIT_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    state: bytes
    seconds: float
    share_landed: float


class Scenario:
    def __init__(
        self, seed: int, print_trace: Callable[[str], None] | None = None, *, with_orders: bool = False
    ) -> None:
        self._with_orders = with_orders
        self._random = random = Random(seed)
        rules = Rules(
            rounds=CALM_ROUNDS + random.choice([8, 16, 30]),
            round_seconds=3.0,
            token_cap=1_024,
            grace_seconds=2.0,
            patience_seconds=12.0,
            staleness=random.choice([3, 4, 8, 16]),
            checkpoint_every=random.choice([2, 4, 10]),
            faults=random.choice([0, 0, 1]),
            overlap=random.random() < 0.8,
            invite_only=seed % 4 == 3,
            checkpoint_updates=(0, 0, 0, 7, 25)[seed % 5],
            batch_tokens=1_500 * (seed % 7 == 6),
            round_payloads=int(seed % 17 == 16),
        )
        self.world = World(
            seed,
            rules,
            payload_bytes=random.choice([200] * 7 + [PIECE_BYTES + 500]),
            weight_bytes=random.choice([1_000] * 7 + [2 * CHUNK_BYTES + 1_000]),
            shards=6 * (seed % 3 == 2 and not with_orders),
            sources={"data": 2_000} if with_orders else {},
            is_seeded=seed % 11 < 4,
            print_trace=print_trace,
        )
        self.world.trace(None, rules)
        self._log_limit = stored_bytes(self.world.manifest.payload_bytes) * (64 if seed % 13 < 3 else 10**6)
        self._host_returns = random.random() < 0.7 or with_orders
        self._host = self.world.add(trains=False)
        self._members = [self._host]
        self._gone: list[Machine] = []
        for _ in range(random.randint(1, 4)):
            self._join(trains=True)
        self._withholder = (
            self.world.add(self._hardware(), kind=Withholder) if random.random() < 0.15 else None
        )

    def _hardware(self) -> Hardware:
        random = self._random
        return Hardware(
            batch_seconds=random.choice([2, 2, 2, 3, 6, 30]),
            apply_seconds=random.choice([0.02, 0.02, 0.5]),
            upload=random.choice([1e7, 1e7, 1.25e6, 3e5]),
            delay=random.choice([0.005, 0.02, 0.02, 0.08]),
            loss=random.choice([0, 0, 0.02, 0.1]),
            is_behind_nat=self._host_returns and random.random() < 0.25,
        )

    def _join(self, *, trains: bool) -> None:
        public = [one for one in self.world.running if not one.hardware.is_behind_nat]
        via = [self._random.choice(public or [self._host]), *([self._host] if self._host_returns else [])]
        config = Config(
            trains,
            hub=not trains,
            log_bytes=self._random.choice([None, None, 1]),
            log_limit=self._log_limit,
            shard_bytes=self._random.choice([2, 100]) * SHARD_BYTES,
            applies_while_training=self._random.random() < 0.5,
        )
        hardware = self._hardware() if trains else Hardware()
        self._members.append(self.world.add(hardware, trains=trains, via=via, config=config))
        self.world.trace(self._members[-1], f"joins with {hardware}")

    def _strike(self) -> None:
        world, random = self.world, self._random
        if self._with_orders:
            give_an_order(world, self._host, random)
            world.run_for(random.choice([0, 0.1, 2]))
        fault = random.choice(
            ["crash", "crash", "mass crash", "pause", "split", "split", "heal", "join", "corrupt"]
        )
        victim = random.choice(self._members)
        seconds = random.choice([1, 4, 15, 50])
        world.trace(victim, f"FAULT {fault} {seconds}")
        if fault.endswith("crash"):
            for machine in self._members if fault == "mass crash" else [victim]:
                if machine.core and (machine is victim) == (fault == "crash"):
                    machine.crash(silently=random.random() < 0.3)
                    world.clock.after(seconds * random.uniform(0.5, 1.5), self._restart, machine)
        elif fault == "pause":
            victim.pause()
            world.clock.after(seconds, victim.resume)
        elif fault == "split":
            world.network.split({machine: random.randrange(2) for machine in world.machines.values()})
        elif fault == "heal":
            world.network.split({})
        elif fault == "join" and len(self._members) < 7:
            self._join(trains=random.random() < 0.85)
        elif fault == "corrupt":
            self._corrupt(victim)

    def _restart(self, machine: Machine) -> None:
        if machine not in self._gone:
            machine.start()

    def _corrupt(self, victim: Machine) -> None:
        """Only where witnesses enough work beside it, with time to repair it before the next fault."""
        world, rules = self.world, self.world.manifest.rules
        view = victim.core and victim.core.view()
        if not (view and view.position) or victim.paused is not None:
            return
        authors = [world.machines[key] for key in dict(view.head.claims)]
        witnesses = [one for one in authors if one in world.running and one.paused is None]
        if len(witnesses) > 2 + rules.faults and not world.network.is_split:
            victim.model.state = digest(b"a flipped bit" + victim.model.state)
            until = min(world.round + 10, rules.rounds - CALM_ROUNDS)
            world.run(lambda: world.round >= until)

    def _calm(self) -> None:
        world = self.world
        world.trace(None, "CALM")
        world.network.split({})
        if self._withholder and not world.manifest.rules.faults:
            self._withholder.crash()  # with no fault allowed for, it is the other side of a split
        trainers = [machine for machine in self._members if machine.config.trains]
        if self._host_returns:
            self._gone = [
                machine for machine in trainers[1:] if not machine.core and self._random.random() < 0.3
            ]
        for machine in self._members:
            machine.resume()
            self._restart(machine)
        if not self._host_returns:
            world.run(lambda: all(one.core and one.core.view().position for one in trainers))
            world.run(self._are_all_linked)
            self._gone.append(self._host)
            self._host.crash()

    def _are_all_linked(self) -> bool:
        links = [one.core.view().neighbours for one in self._members if one.core]
        reach_host = all(one.identity.key in links[0] for one in self._members[1:])
        return reach_host and min(map(len, links)) >= len(links) - 1

    def _disturb_the_last_round(self) -> None:
        world, random = self.world, self._random
        last = world.manifest.rules.rounds - random.randrange(3)
        world.run(lambda: world.round >= last)
        world.run_for(random.uniform(0, 3))
        victim = random.choice(world.running)
        world.trace(victim, "FAULT at the last round")
        if self._host_returns and victim is self._host:
            self._join(trains=True)
        elif victim.config.trains and random.random() < 0.5:
            victim.crash()
            world.run_for(random.uniform(0, 20 if self._host_returns else 3))
            victim.start()
        else:
            victim.pause()
            world.clock.after(random.uniform(0, 5), victim.resume)

    def play(self) -> Outcome:
        """Raises `BrokenPromise`."""
        world = self.world
        calm_round = world.manifest.rules.rounds - CALM_ROUNDS

        def is_over() -> bool:
            return world.round >= calm_round or world.clock.now > CHAOS_LIMIT_SECONDS

        while not is_over():
            next_fault = world.clock.now + self._random.expovariate(1 / 8)
            world.run(lambda at=next_fault: is_over() or world.clock.now >= at)  # type: ignore[misc]
            if not is_over():
                self._strike()
        self._calm()
        has_time = world.round <= calm_round + CALM_ROUNDS // 2  # a side of a split may have run to the end
        self._disturb_the_last_round()
        applied = world.finish()
        honest = [machine for machine in world.machines.values() if machine.is_honest]
        for machine in honest:
            if any(isinstance(one, Notice) and one.kind == "shared_identity" for _, one in machine.reports):
                raise BrokenPromise(f"{machine.name} took its own updates for another node's")
        for machine, banned, reason in world.network.bans:
            if machine.is_honest and banned.is_honest:
                raise BrokenPromise(f"{machine.name} banned {banned.name}: {reason}")
        obeyed = self._host.log.standing_at(world.round).orders
        if has_time and obeyed != world.orders:
            raise BrokenPromise(f"{obeyed} of {world.orders} orders took effect")
        state = next(machine.model.state for machine in honest if machine.has_finished)
        return Outcome(state, world.clock.now, share_landed(honest, applied))
