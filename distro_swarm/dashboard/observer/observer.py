"""Follows views of a node's core, and keeps the history that its dashboard shows."""

import time
from collections.abc import Callable, Sequence

from ...core.view import View
from ...ledger.tree import Switch
from ...net.statuses import status_seconds
from ...protocol.identity import peer_id
from ...store.log import Log
from ..sinks import Sink
from ..stats import Event, EventKind, Phase
from .chain import CreditBook, RoundRecorder
from .clock import LIVE_ROUNDS, RoundClock, rounds_behind
from .history import History
from .orders import changes, plan_of
from .peers import Roster
from .reports import Poll

SLICE_SECONDS = 0.01  # of catching up, before the node's loop gets its turn


class Observer:
    """Each view must be the latest, so that it matches the log, which this only reads.

    `now` is always the monotonic clock. Wall time only labels things for people.
    """

    def __init__(
        self,
        view: View,
        log: Log,
        history: History,
        now: float,
        sinks: Sequence[Sink] = (),
        wall: Callable[[], float] = time.time,
    ) -> None:
        self._rules, self.history, self.wall, self._sinks = view.manifest.rules, history, wall, sinks
        self._recorder = RoundRecorder(log, history)
        self._recorder.drop_undone()
        self.credit = CreditBook(view, log, history)
        self.poll = Poll(view, log, history)
        self.roster = Roster(view, history, self._tell, now)
        self.traffic_since = history.fact("traffic_since") or wall()
        self.reorgs = int(history.fact("reorgs") or 0)
        self.last_round_at = history.fact("last_round_at")
        self._saved = self.reorgs, self.last_round_at
        self._head, self._started_at = view.head, now
        self._told_standing = self._head.standing
        self._clock = RoundClock()
        self._awaited_since = now  # the next round
        self._is_moving = False  # the latest round arrived live, and the next is under way
        self._events: list[Event] = []
        self._tell("started")

    def _tell(self, kind: EventKind, key: bytes | None = None) -> None:
        self._events.append(Event(self.wall(), kind, self._head.round, peer_id(key) if key else None))

    def phase(self, view: View, now: float) -> Phase:
        rules = self._rules
        if not plan_of(view).goes_on:
            return "finished" if self._head.is_last(rules) else "paused"
        if rounds_behind(view) > LIVE_ROUNDS:
            return "syncing"
        if self._head.round == 0:
            return "waiting"
        has_listened = now - self._started_at > 2 * status_seconds(rules)
        lacks_trainers = has_listened and self.roster.trainers_expected() <= rules.faults
        if lacks_trainers or now - self._awaited_since > 2 * view.rules.patience_seconds + 1:
            return "stalled"
        return "training" if self._is_moving else "waiting"

    def was_frozen(self, now: float) -> None:
        """The node did not run for a while, so the silence until now was its own."""
        self._stand_still(now)
        self.roster.was_frozen(now)

    def _stand_still(self, now: float) -> None:
        self._clock.interrupt()
        self._awaited_since, self._is_moving = now, False

    def on_switch(self, view: View, switch: Switch, now: float) -> None:
        rules = self._rules
        before, self._head = self._head, switch.added[-1] if switch.added else switch.start
        is_jump = switch.start is not before and not (
            switch.undone and switch.undone[-1].parent is switch.start
        )
        if is_jump:
            self._events.append(Event(self.wall(), "jump", switch.start.round))
        elif switch.undone:
            self._note_reorg(switch)
        self._note_orders(switch)
        if self._head.is_last(rules) and not before.is_last(rules) and not plan_of(view).ended:
            self._tell("finished")
        self.poll.undo_after(switch.start.round)
        new = range(before.round + 1, self._head.round + 1)
        is_live = not is_jump and max(len(new), rounds_behind(view)) <= LIVE_ROUNDS
        if is_live:
            authors = {update.author for block in switch.added for update in block.updates}
            self.roster.saw_work(authors, now, self.wall())
        else:
            self._clock.interrupt()
        if new:
            self._awaited_since, self._is_moving, self.last_round_at = now, is_live, self.wall()
            self._recorder.note_times(self._clock.time(view, new, now))
        if self._head.standing.paused or self._head.is_last(rules):
            self._stand_still(now)

    def _note_orders(self, switch: Switch) -> None:
        """By their count, so that a round that is replaced does not tell its orders again."""
        for block in (switch.start, *switch.added):
            if block.standing.orders > self._told_standing.orders:
                kinds = changes(self._told_standing, block.standing, self._rules)
                self._events += [Event(self.wall(), kind, block.round) for kind in kinds]
                self._told_standing = block.standing

    def _note_reorg(self, switch: Switch) -> None:
        """The newest round often gives way to the same one with a late update added. That is no news."""
        kept = {update.id for block in switch.added for update in block.updates}
        if len(switch.undone) > 1 or any(update.id not in kept for update in switch.undone[0].updates):
            self.reorgs += 1
            self._events.append(Event(self.wall(), "reorg", switch.start.round, undone=len(switch.undone)))

    def follow_chain(self, view: View) -> bool:
        """Does one slice of work. Returns whether the history and the credit have reached the head."""
        with self.history.transaction():
            records = list(self._recorder.advance(view, time.perf_counter() + SLICE_SECONDS / 2))
            self.credit.advance(view, time.perf_counter() + SLICE_SECONDS / 2)
        for sink in self._sinks:
            for record in records:
                sink.add_round(record)
        head = view.head
        return self.credit.latest.seal == head.id and (not records or records[-1].seal == head.id)

    def follow_swarm(self, view: View, now: float, *, is_last: bool = False) -> None:
        with self.history.transaction():
            self.roster.look(view, now, self.wall())
            self._clock.check_links(view)
            can_fill_a_round = self.roster.trainers_at_work() > self._rules.faults
            if not (can_fill_a_round and plan_of(view).goes_on):
                self._stand_still(now)
            if is_last:
                self.roster.save(everyone=True, now=now)
            for sighting in view.statuses.values():
                self.poll.hear(view, sighting.status)
            measured = list(self.poll.save())
            events, self._events = self._events, []
            self.history.add_events(events)
            if self.last_round_at and self._saved != (self.reorgs, self.last_round_at):
                self._saved = self.reorgs, self.last_round_at
                self.history.set_fact("reorgs", self.reorgs)
                self.history.set_fact("last_round_at", self.last_round_at)
                self.history.set_fact("traffic_since", self.traffic_since)
        for sink in self._sinks:
            for round_, scalars in measured:
                sink.write(round_, scalars)
