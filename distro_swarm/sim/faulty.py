"""Members that break the protocol, each in one way. They reach into their own core to do it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ..audit.examiner import Verdicts
from ..core import events, jobs
from ..core.core import Action, Core
from ..ledger.chain import Block
from ..ledger.ledger import Ledger
from ..net.neighbours import Answer, Send
from ..protocol.errors import FormatError
from ..protocol.limits import MAX_FINDINGS_PER_UPDATE
from ..protocol.messages import Have, Head, Hub, Want
from ..protocol.records import Seal, Update, piece_hashes
from ..protocol.reports import Published
from ..protocol.standing import Finding
from ..protocol.work import SAMPLE_BYTES, Vouch
from .machine import SAMPLE_TOKENS, Machine


class Faulty(Machine):
    is_honest = False

    @property
    def _core(self) -> Core:
        assert self.core is not None
        return self.core

    @property
    def _ledger(self) -> Ledger:
        return self._core._ledger

    def _invent(self, base: Block, slot: int, tokens: int = 1) -> Update:
        payload = self.random.randbytes(self.world.manifest.payload_bytes)
        blank = bytes(32)
        update = Update(
            self.world.manifest.id,
            base.id,
            slot,
            tokens,
            1.0,
            blank,
            blank,
            len(payload),
            piece_hashes(payload),
        )
        receipt = self.random.randbytes(tokens // SAMPLE_TOKENS * SAMPLE_BYTES)
        update = self.identity.sign(structs.replace(update, admission=self.config.admission, receipt=receipt))
        self.log.put_update(update, payload)
        self._ledger.hold(update, self.now)
        return update

    def _seal(self, parent: Block, updates: Iterable[Update]) -> Block:
        seal = self.identity.sign(Seal(parent.id, tuple(sorted(update.id for update in updates))))
        return self._ledger.add_seal(seal, self.now, self.now)

    def _advertise(self, tip: Block) -> None:
        if tip in self._ledger.tree.branches:
            self._core._follow(self._ledger._switch(tip, "forged", self.now))
            self._core._linking.announce_head()


class Withholder(Faulty):
    """Announces and seals its own updates, and never hands them over."""

    def perform(self, action: Action) -> None:
        if isinstance(action, Published):
            self._ledger.note_spread(bytes.fromhex(action.update), self.now)
        elif isinstance(action, Send) and isinstance(action.item, Answer):
            want, held = action.item.want, self._ledger.pool.updates
            ids = [
                id_
                for id_ in want.ids
                if want.blob or (id_ in held and held[id_].author != self.identity.key)
            ]
            action = Send(action.peer, replace(action.item, want=Want(tuple(ids), want.blob)))
        super().perform(action)


def censor(machine: Faulty) -> None:
    ledger, slot = machine._ledger, machine._ledger.head.round + 1
    victim = next(key for key, one in machine.world.machines.items() if one.config.trains)
    others = [update for update in ledger.pool.includable.values() if update.author != victim]
    if ledger.votes.of(update.author for update in others if update.slot == slot) > ledger.votes.faults:
        machine._advertise(machine._seal(ledger.head, others))


class Censor(Faulty):
    """Seals each round as early as it can, without the first trainer's updates."""

    def handle(self, event: events.Event) -> None:
        censor(self)
        super().handle(event)


class Equivocator(Faulty):
    """Gives each neighbour a different update for the same slot."""

    def perform(self, action: Action) -> None:
        if isinstance(action, Send) and isinstance(action.item, Have) and len(action.item.ids) == 1:
            update = self._ledger.pool.updates.get(action.item.ids[0])
            if (
                update
                and update.author == self.identity.key
                and (base := self._ledger.tree.blocks.get(update.base))
            ):
                action = Send(action.peer, Have((self._invent(base, update.slot).id,)))
        super().perform(action)


class Burster(Faulty):
    """After each of its updates, seals several rounds of its own at once."""

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        tip = self._ledger.head
        for _ in range(5):
            if not tip.is_last(self._ledger.rules):
                tip = self._seal(tip, [self._invent(tip, tip.round + 1)])
        self._advertise(tip)
        return super().compute(job, tokens)


class OldForker(Faulty):
    """Now and then reveals a long fork from an old round, and claims that it is the heaviest."""

    _is_revealing = False

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        ledger = self._ledger
        if ledger.head.round % 12 == 11 and not self._is_revealing:
            *_, tip = (block for block in ledger.head.ancestry(9) if block.id in ledger.tree.blocks)
            for _ in range(20):
                if not tip.is_last(ledger.rules):
                    tip = self._seal(tip, [self._invent(tip, tip.round + 1)])
            self._is_revealing = True
            self._advertise(tip)
            ledger.decide = lambda now, may_seal: []  # type: ignore[method-assign, misc]
            self.later(4 * ledger.rules.grace_seconds, self._return)
        return super().compute(job, tokens)

    def _return(self) -> None:
        self._is_revealing = False
        self.crash()
        self.start()

    def perform(self, action: Action) -> None:
        if self._is_revealing and isinstance(action, Send) and isinstance(action.item, Head):
            action = Send(action.peer, structs.replace(action.item, weight=10**9))
        super().perform(action)


def slander(machine: Machine) -> tuple[Finding, ...]:
    honest = [key for key, one in machine.world.machines.items() if one.is_honest]
    return tuple(Finding(key, "unassigned") for key in honest[:MAX_FINDINGS_PER_UPDATE])


class Slanderer(Faulty):
    """Accuses every honest peer."""

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        return replace(super().compute(job, tokens), findings=slander(self))


class Resealer(Faulty):
    """Holds an update of its own back, and then seals the last rounds again with that one added."""

    DEPTH = 3
    _resealed = 0

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        *undone, tip = self._ledger.head.ancestry(self.DEPTH + 1)
        if tip.round > self._resealed + 2 * self.DEPTH:
            self._resealed = tip.round
            extra = [self._invent(tip, tip.round + 1)]
            with suppress(FormatError):
                for block in reversed(undone):
                    tip, extra = self._seal(tip, [*block.updates, *extra]), []
                self._advertise(tip)
            self.later(self._ledger.rules.grace_seconds, self._start_again)
        return super().compute(job, tokens)

    def _start_again(self) -> None:
        self.crash()
        self.start()

    def handle(self, event: events.Event) -> None:
        """It publishes nothing in the ordinary way, so that its slots stay free."""
        super().handle(jobs.Skipped("no_data", "") if isinstance(event, jobs.Trained) else event)


class Pretender(Faulty):
    """Claims whole batches, of which it trains on a share. It vouches for every faulty applicant."""

    real_share = 0.0
    honest_rounds = 0  # before it begins

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        trained, cap = super().compute(job, tokens), self.world.manifest.rules.token_cap
        if job.slot <= self.honest_rounds:
            return trained
        samples = cap // SAMPLE_TOKENS
        real = trained.receipt[: int(self.real_share * samples) * SAMPLE_BYTES]
        receipt = real + self.random.randbytes(samples * SAMPLE_BYTES - len(real))
        faulty = (key for key, one in self.world.machines.items() if not one.is_honest)
        vouches = tuple(Vouch(key, 2**40) for key in faulty if key in self._core.view().applicants)
        return replace(
            trained, tokens=cap, samples=samples, receipt=receipt, verdicts=Verdicts(vouches=vouches)
        )


class Idler(Faulty):
    """An applicant that does no work at all, and offers itself as a hub with the best of all chains."""

    def compute(self, job: jobs.Train, tokens: int) -> jobs.Trained:
        cap = self.world.manifest.rules.token_cap
        receipt = self.random.randbytes(cap // SAMPLE_TOKENS * SAMPLE_BYTES)
        self._core._neighbours.broadcast(Hub())
        self._core._neighbours.broadcast(Head(self.random.randbytes(32), job.slot + 1, 2**60, 2**30))
        return jobs.Trained(b"\0", cap, 1.0, receipt=receipt)


KINDS = (Withholder, Censor, Equivocator, Burster, OldForker, Slanderer)
