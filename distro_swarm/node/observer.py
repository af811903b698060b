"""Follows a node's core, and keeps the history that its dashboard shows. It changes nothing in the core."""

import time
from collections.abc import Callable
from statistics import median_low
from typing import Protocol

from ..ledger.tree import Switch
from ..protocol.identity import peer_id
from ..protocol.stats import Event, EventKind, Phase
from ..store.history import History, RoundRecord
from .core import Core
from .observer_chain import CreditBook, RoundRecorder
from .observer_reports import HeldOutPoll
from .observer_roster import Roster

SLICE_SECONDS = 0.01  # of catching up, before the node's loop gets its turn
LIVE_ROUNDS = 3  # more than this at once is catching up, and says nothing about the swarm's pace


class Sink(Protocol):
    def add_round(self, record: RoundRecord) -> None:
        """A round that comes again undoes all from there on."""

    def add_held_out(self, round_: int, loss: float) -> None: ...


class Observer:
    """`now` is always the monotonic clock. Wall time only labels things for people."""

    def __init__(
        self,
        core: Core,
        history: History,
        now: float,
        sink: Sink | None = None,
        wall: Callable[[], float] = time.time,
    ) -> None:
        self.core, self.history, self.wall, self._sink = core, history, wall, sink
        self._recorder = RoundRecorder(core, history)
        self._recorder.drop_undone()
        self.credit = CreditBook(core, history)
        self.held_out = HeldOutPoll(core, history)
        self.roster = Roster(core, history, self._tell, now)
        self.reorgs = int(history.fact("reorgs") or 0)
        self.last_round_at = history.fact("last_round_at")
        self._saved = self.reorgs, self.last_round_at
        self._head, self._grew_at = core.ledger.head, now
        self._is_timing = False
        self._events: list[Event] = []
        self._tell("started")

    def _tell(self, kind: EventKind, key: bytes | None = None) -> None:
        self._events.append(Event(self.wall(), kind, self._head.round, peer_id(key) if key else None))

    def _is_behind(self) -> bool:
        rounds = [head.round for _, head in self.core.neighbours.heads()]
        return bool(rounds) and median_low(rounds) > self._head.round + LIVE_ROUNDS

    def phase(self, now: float) -> Phase:
        rules = self.core.manifest.rules
        if self._head.is_last(rules):
            return "finished"
        if self._head.standing.paused:
            return "paused"
        if self._is_behind():
            return "syncing"
        if self._head.round == 0:
            return "waiting"
        if now - self._grew_at > 2 * rules.patience_seconds + 1:
            return "stalled"
        return "training" if self._is_timing or self._head.round == 1 else "waiting"

    def on_switch(self, switch: Switch, now: float) -> None:
        before, self._head = self._head, switch.added[-1] if switch.added else switch.start
        is_jump = switch.start is not before and not (
            switch.undone and switch.undone[-1].parent is switch.start
        )
        if is_jump:
            self._events.append(Event(self.wall(), "jump", switch.start.round))
        elif switch.undone:
            self._note_reorg(switch)
        if self._head.standing.bars is not before.standing.bars:
            for key in sorted(self._head.standing.bar_on.keys() - before.standing.bar_on.keys()):
                if key in self.roster.members:
                    self._tell("excluded", key)
        self.held_out.undo_after(switch.start.round)
        gained = self._head.round - before.round
        is_live = not is_jump and gained <= LIVE_ROUNDS and not self._is_behind()
        if is_live:
            authors = {update.author for block in switch.added for update in block.updates}
            self.roster.saw_work(authors, now, self.wall())
        if gained > 0:
            if is_live and self._is_timing:
                for round_ in range(before.round + 1, self._head.round + 1):
                    self._recorder.note_time(round_, (now - self._grew_at) / gained)
            self._grew_at, self.last_round_at = now, self.wall()
            # Round 2 may be computed while round 1 still waits for its peers, and then takes no time.
            self._is_timing = is_live and self._head.round > 1 and not self._head.standing.paused
            if self._head.is_last(self.core.manifest.rules):
                self._tell("finished")

    def _note_reorg(self, switch: Switch) -> None:
        """The newest round often gives way to the same one with a late update added. That is no news."""
        kept = {update.id for block in switch.added for update in block.updates}
        if len(switch.undone) > 1 or any(update.id not in kept for update in switch.undone[0].updates):
            self.reorgs += 1
            self._events.append(Event(self.wall(), "reorg", switch.start.round, undone=len(switch.undone)))

    def follow_chain(self) -> bool:
        """Does one slice of work. Returns whether the history and the credit have reached the head."""
        with self.history.transaction():
            records = list(self._recorder.advance(time.perf_counter() + SLICE_SECONDS / 2))
            self.credit.advance(time.perf_counter() + SLICE_SECONDS / 2)
        if self._sink:
            for record in records:
                self._sink.add_round(record)
        head = self.core.ledger.head
        return self.credit.latest.seal == head.id and (not records or records[-1].seal == head.id)

    def follow_swarm(self, now: float, *, is_last: bool = False) -> None:
        with self.history.transaction():
            self.roster.look(now, self.wall())
            if is_last:
                self.roster.save(everyone=True, now=now)
            for sighting in self.core.presence.latest.values():
                self.held_out.hear(sighting.status)
            measured = list(self.held_out.save())
            events, self._events = self._events, []
            self.history.add_events(events)
            if self.last_round_at and self._saved != (self.reorgs, self.last_round_at):
                self._saved = self.reorgs, self.last_round_at
                self.history.set_fact("reorgs", self.reorgs)
                self.history.set_fact("last_round_at", self.last_round_at)
        if self._sink:
            for round_, loss in measured:
                self._sink.add_held_out(round_, loss)
