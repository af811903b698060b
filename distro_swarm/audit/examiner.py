"""Checks receipts by computing single samples again: those of members' updates, and of applicants' trials."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from ..ledger.evidence import FIRST_AUDITED_SLOT, Claim
from ..protocol.work import Vouch, claimed_samples, stamp_level

MEMBERS_SHARE, SUSPECTS_SHARE, APPLICANTS_SHARE = 0.01, 0.005, 0.015  # of the training time
SAVED_BATCHES, ADVANCE_BATCHES = 16, 800  # of a share, that may be unspent, or borrowed for a suspect
CLEAR = 0.5  # an agreement that needs no comparison. Honest work has about 0.8, and a guess 0 ± 0.06
SHORT_SHARE = 0.45  # of this peer's agreement with its own receipt of the same age
SUSPECT_SAMPLES, TRIAL_SAMPLES = 4, 3
CLEARED_BATCHES = 64  # before it looks again at one whom no more have accused
OWN_KEPT = 32
STAMP_SHARE, LEAST_STAMP_TRIES = 0.1, 32

Check = Callable[[Claim, int], float | None]


class Cases(NamedTuple):
    """What there is to check after a batch."""

    landed: tuple[Claim, ...] = ()
    accused: tuple[
        tuple[bytes, int], ...
    ] = ()  # with a number that grows with the accusers; the highest first
    applicants: tuple[tuple[Claim, ...], ...] = ()  # each one's trials, in the order of the queue


class Verdicts(NamedTuple):
    short: tuple[bytes, ...] = ()  # authors that claimed samples which they did not train on
    vouches: tuple[Vouch, ...] = ()
    refused: tuple[bytes, ...] = ()  # applicants


@dataclass
class _Budget:
    share: float
    credit: float = 0.0  # seconds

    def earn(self, seconds: float) -> None:
        self.credit = min(self.credit + self.share * seconds, SAVED_BATCHES * self.share * seconds)


class Examiner:
    def __init__(self, me: bytes, check: Check, clock: Callable[[], float], random: Random) -> None:
        """A cheat must not be able to foresee `random`."""
        self._me, self._check, self._clock, self._random = me, check, clock, random
        self._members, self._suspects, self._applicants = map(
            _Budget, (MEMBERS_SHARE, SUSPECTS_SHARE, APPLICANTS_SHARE)
        )
        self._own: deque[Claim] = deque(maxlen=OWN_KEPT)
        self._own_agreements: dict[int, float] = {}  # by slot, on the present weights
        self._cleared_at: dict[tuple[bytes, int], int] = {}
        self._short: dict[bytes, None] = {}
        self._batches = 0
        self.spent_seconds = 0.0

    def review(self, cases: Cases, trained_seconds: float) -> Verdicts:
        """Call it after each batch."""
        self._batches += 1
        self._own_agreements.clear()
        self._short.clear()
        for budget in (self._members, self._suspects, self._applicants):
            budget.earn(trained_seconds)
        claims = [
            one for one in cases.landed if one.slot >= FIRST_AUDITED_SLOT and claimed_samples(one.receipt)
        ]
        self._own += (one for one in claims if one.author == self._me)
        others = {one.author: one for one in claims if one.author != self._me}
        self._check_the_accused(cases.accused, others, ADVANCE_BATCHES * SUSPECTS_SHARE * trained_seconds)
        self._check_at_random([one for one in claims if one.author in others])
        return Verdicts(tuple(self._short), *self._examine(cases.applicants))

    def _agreement(self, claim: Claim, sample: int, budget: _Budget) -> float | None:
        started = self._clock()
        agreement = self._check(claim, sample)
        spent = max(self._clock() - started, 1e-4)
        budget.credit, self.spent_seconds = budget.credit - spent, self.spent_seconds + spent
        return agreement

    def _holds(self, claim: Claim, sample: int, budget: _Budget) -> bool | None:
        """None where honest work could not be told from a guess, as when the weights move fast."""
        if (agreement := self._agreement(claim, sample, budget)) is None or agreement >= CLEAR:
            return None if agreement is None else True
        if not (own := next((one for one in reversed(self._own) if one.slot <= claim.slot), None)):
            return None
        if own.slot not in self._own_agreements:
            sample = self._random.choice(claimed_samples(own.receipt))
            self._own_agreements[own.slot] = self._agreement(own, sample, budget) or 0.0
        usual = self._own_agreements[own.slot]
        return False if usual >= CLEAR and agreement < SHORT_SHARE * usual else None

    def _look_closer(self, claim: Claim, misses: int, but: int | None = None) -> None:
        """It takes two samples that fail, or all of them."""
        samples = [one for one in claimed_samples(claim.receipt) if one != but]
        needed = min(2, len(samples) + misses)
        for sample in self._random.sample(samples, min(len(samples), SUSPECT_SAMPLES)):
            if misses < needed:
                misses += self._holds(claim, sample, self._suspects) is False
        if misses >= needed:
            self._short[claim.author] = None

    def _check_the_accused(
        self, accused: Sequence[tuple[bytes, int]], claims: Mapping[bytes, Claim], advance: float
    ) -> None:
        self._cleared_at = {
            key: at for key, at in self._cleared_at.items() if self._batches - at < CLEARED_BATCHES
        }
        for case in accused:
            if case[0] in claims and case not in self._cleared_at and self._suspects.credit > -advance:
                self._look_closer(claims[case[0]], 0)
                self._cleared_at[case] = self._batches

    def _check_at_random(self, claims: Sequence[Claim]) -> None:
        """Every claimed token is as likely, however the tokens are split over identities."""
        while self._members.credit > 0 and (
            claims := [one for one in claims if one.author not in self._short]
        ):
            [claim] = self._random.choices(claims, [one.tokens for one in claims])
            sample = self._random.choice(claimed_samples(claim.receipt))
            if self._holds(claim, sample, self._members) is False:
                self._look_closer(claim, 1, sample)

    def _examine(self, applicants: Sequence[Sequence[Claim]]) -> tuple[tuple[Vouch, ...], tuple[bytes, ...]]:
        vouches, refused = [], []
        for trials in applicants:
            samples = [(trial, sample) for trial in trials for sample in claimed_samples(trial.receipt)]
            if self._applicants.credit <= 0:
                break
            results: Counter[bool | None] = Counter()
            chosen = self._random.sample(samples, min(len(samples), TRIAL_SAMPLES))
            for trial, sample in chosen:
                if not (results[False] or results[None]):
                    results[self._holds(trial, sample, self._applicants)] += 1
            if results[False] or not chosen:
                refused.append(trials[0].author)
            elif not results[None]:
                vouches.append(Vouch(trials[0].author, sum(trial.tokens for trial in trials)))
        return tuple(vouches), tuple(refused)


class Stamper:
    """An applicant's search for a better stamp, which goes on for as long as it waits."""

    def __init__(self, run: bytes, me: bytes, first: int) -> None:
        self._run, self._me, self._next = run, me, first
        self.best, self._level = first, -1

    def search(self, should_go_on: Callable[[], bool]) -> int:
        first = self._next
        while self._next - first < LEAST_STAMP_TRIES or should_go_on():
            if (level := stamp_level.__wrapped__(self._run, self._me, self._next)) > self._level:
                self.best, self._level = self._next, level
            self._next += 1
        return self.best
