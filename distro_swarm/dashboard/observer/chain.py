"""Copies the head chain into the history and adds up its credit, a little at a time."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.view import View
from ...ledger.chain import Block, mean_loss
from ...ledger.credit import Credits, credited, credits_at
from ...protocol.records import Totals
from ...store.log import Log
from .history import WHOLE_ROUNDS, History, RoundRecord, stride

MAX_LOSS = 1e9  # losses are strangers' numbers, and their sums must stay finite
CHEAP_UNDO_ROUNDS = 8
SAMPLES_OF_A_GAP = 256


def bounded(loss: float) -> float:
    return max(-MAX_LOSS, min(loss, MAX_LOSS))


def block_of(view: View, log: Log, round_: int) -> Block:
    """A round of the head chain that the log holds. One read from disk has no parent or totals."""
    if round_ > view.chain[0].round:
        return view.chain[round_ - view.chain[0].round]
    (seal, updates), standing = log.read(round_), log.standing_at(round_)
    return Block(seal.id, round_, None, Totals(), frozenset(), seal, tuple(updates), standing=standing)


class RoundRecorder:
    def __init__(self, log: Log, history: History) -> None:
        self._log, self._history = log, history
        self.seconds: dict[int, float] = {}  # how long each of the latest rounds took
        self._unsaved: dict[int, float] = {}

    def note_times(self, seconds: dict[int, float]) -> None:
        self.seconds |= seconds
        self._unsaved |= seconds
        while len(self.seconds) > WHOLE_ROUNDS:
            del self.seconds[next(iter(self.seconds))]

    def drop_undone(self) -> int:
        """Returns the last round that stands. Those before the log's start cannot be checked, and stay."""
        log = self._log
        while last := self._history.last_seal():
            round_, seal = last
            if round_ < log.root.round or log.round_of(seal) == round_:
                return round_
            self._history.undo_after(min(round_ - 1, log.last_round))
        return 0

    def advance(self, view: View, deadline: float) -> Iterator[RoundRecord]:
        """Of a long stretch that the node did not watch, it takes only samples."""
        log, rules = self._log, view.manifest.rules
        head, round_ = view.head.round, max(self.drop_undone(), log.root.round)
        unsaved, self._unsaved = self._unsaved, {}
        self._history.correct_times(unsaved)
        while round_ < head:
            round_ += stride(head - round_ - WHOLE_ROUNDS, SAMPLES_OF_A_GAP)
            block = block_of(view, log, round_)
            record = RoundRecord(
                round_,
                block.id,
                bounded(mean_loss(block, rules)),
                trainers=len({update.author for update in block.updates}),
                tokens=sum(block.tokens_of(update, rules) for update in block.updates),
                seconds=self.seconds.get(round_),
            )
            self._history.add_round(record)
            yield record
            if time.perf_counter() > deadline:
                return


@dataclass(frozen=True)
class Tally:
    round: int
    seal: bytes
    credits: Credits


class CreditBook:
    def __init__(self, view: View, log: Log, history: History) -> None:
        self._log, self._history = log, history
        self._tallies = deque([self._newest_checkpoint(view)], maxlen=CHEAP_UNDO_ROUNDS)

    @property
    def latest(self) -> Tally:
        return self._tallies[-1]

    def _newest_checkpoint(self, view: View) -> Tally:
        on_chain = [one for one in view.checkpoints if self._log.round_of(one.seal) == one.round]
        checkpoint = sorted([self._log.root, *on_chain], key=lambda one: one.round)[-1]
        return Tally(checkpoint.round, checkpoint.seal, credits_at(checkpoint))

    def advance(self, view: View, deadline: float) -> None:
        log, tallies, rules = self._log, self._tallies, view.manifest.rules
        while tallies and log.round_of(tallies[-1].seal) is None:
            tallies.pop()
        if not tallies or view.head.round - self.latest.round > WHOLE_ROUNDS:
            start = self._newest_checkpoint(view)
            if not tallies or start.round > self.latest.round:
                tallies.append(start)
        while self.latest.round < view.head.round:
            block = block_of(view, log, self.latest.round + 1)
            credits = credited(self.latest.credits, [block], rules)
            tallies.append(Tally(block.round, block.id, credits))
            self._history.mark_credit(block.round, ((key, one.tokens) for key, one in credits.items()))
            if time.perf_counter() > deadline:
                return
