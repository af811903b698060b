"""The queue of applicants in a run that admits by work, with their latest trials."""

from collections import Counter
from dataclasses import dataclass, field

from ..ledger.standing import is_member
from ..protocol.errors import FormatError
from ..protocol.messages import Applying
from ..protocol.work import Trial, stamp_level
from .context import Context

TRIAL_ROUNDS = 12  # of work that an applicant must show
MOST_HELD, MOST_PASSED_ON = 16, 4  # applicants
MOST_FROM_A_LINK = 4 * MOST_PASSED_ON  # trials in a round
SILENT_ROUNDS = 32
TURN_ROUNDS = 256  # at the front; then it needs a better stamp
MOST_SPENT = 16_384


@dataclass
class Applicant:
    level: int
    since: int  # the round in which its first trial came
    trials: dict[int, Trial] = field(default_factory=dict)  # by slot
    turn: int = 0  # rounds that it has been at the front


class Applicants:
    """The best stamp goes first. So identities that cost nothing cannot keep an applicant waiting."""

    def __init__(self, context: Context) -> None:
        self._manifest, self._ledger, self._me = context.manifest, context.ledger, context.identity.key
        self._neighbours = context.neighbours
        self.queue: dict[bytes, Applicant] = {}  # the front first
        self._spent: dict[bytes, int] = {}  # the level of the stamp that each has used up
        self._received: Counter[bytes] = Counter()
        self._round = 0

    @property
    def front(self) -> list[bytes]:
        return list(self.queue)[:MOST_PASSED_ON]

    def _may_apply(self, key: bytes) -> bool:
        standing = self._ledger.head.standing
        return not (standing.settings.is_closed or is_member(standing, key) or key in standing.bar_on)

    def follow(self) -> None:
        """Call it when the head has changed."""
        round_, front = self._ledger.head.round, self.front
        self._received.clear()
        for key, one in list(self.queue.items()):
            one.turn += (key in front) * max(0, round_ - self._round)
            newest = max(one.trials)
            one.trials = {slot: trial for slot, trial in one.trials.items() if slot > newest - TRIAL_ROUNDS}
            if one.turn > TURN_ROUNDS:
                self.dismiss(key)
            elif newest < round_ - SILENT_ROUNDS or not self._may_apply(key):
                del self.queue[key]
        self._round = round_

    def dismiss(self, key: bytes) -> None:
        if one := self.queue.pop(key, None):
            self._spent[key] = one.level
            if len(self._spent) > MOST_SPENT:
                del self._spent[next(iter(self._spent))]

    def learn(self, trial: Trial, sender: bytes) -> None:
        """Raises `FormatError`."""
        round_, key, held = self._ledger.head.round, trial.author, self.queue.get(trial.author)
        is_fresh = round_ - self._ledger.rules.staleness < trial.slot <= round_ + 2
        if not (is_fresh and self._may_apply(key)) or key == self._me or (held and trial.slot in held.trials):
            return
        self._received[sender] += 1
        if self._received[sender] > MOST_FROM_A_LINK:
            return
        if trial.run != self._manifest.id or not trial.is_authentic:
            raise FormatError("it sent a trial that is forged, or from another run")
        if (level := trial.level) <= self._spent.get(key, -1):
            return
        if level != stamp_level(trial.run, key, trial.stamp):
            raise FormatError("it sent a trial whose stamp is not of the level that it states")
        held = self.queue.setdefault(key, Applicant(level, round_))
        held.trials[trial.slot], held.level = trial, max(level, held.level)
        self.queue = dict(sorted(self.queue.items(), key=lambda pair: (-pair[1].level, pair[0]))[:MOST_HELD])
        if key in self.front:
            self.send(trial, but=sender)

    def send(self, trial: Trial, but: bytes = b"") -> None:
        standing = self._ledger.head.standing
        for peer, link in self._neighbours.by_key.items():
            if peer not in (but, trial.author) and (link.serves or is_member(standing, peer)):
                self._neighbours.send(peer, Applying(trial))
