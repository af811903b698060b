"""A peer's part in checking work: what it gives its examiner, and what it then says in its updates."""

from collections import defaultdict, deque
from collections.abc import Iterable

from ...audit.examiner import Cases, Verdicts
from ...ledger.chain import Block, covered_tokens
from ...ledger.deal import Dealer, Hand, dealer_of
from ...ledger.evidence import Claim
from ...ledger.membership import APPROVAL_ROUNDS, approval_of
from ...ledger.standing import FINDING_ROUNDS
from ...net.applicants import TRIAL_ROUNDS, Applicant, Applicants
from ...net.context import Context
from ...protocol.codec import digest
from ...protocol.data import Deal
from ...protocol.limits import MAX_FINDINGS_PER_UPDATE
from ...protocol.reports import Probation
from ...protocol.standing import Finding, Standing
from ...protocol.work import Trial, Vouch, claimed_samples, stamp_level
from .. import jobs

MOST_CLAIMS = 1_024
CLAIM_ROUNDS = 4  # then a landed update is too old to check


def trial_seed(applicant: bytes, base: bytes) -> bytes:
    """So that no trial can be made ahead of time, or serve twice."""
    return digest(applicant + base)


class Checking:
    def __init__(self, context: Context, applicants: Applicants) -> None:
        self._manifest, self._rules, self._identity = (
            context.manifest,
            context.manifest.rules,
            context.identity,
        )
        self._ledger, self._report, self._applicants = context.ledger, context.report, applicants
        self._deals: dict[bytes, tuple[Deal, Standing]] = {}  # by seal
        self._landed: deque[tuple[int, Claim]] = deque(maxlen=MOST_CLAIMS)  # with its round
        self._short: dict[bytes, int] = {}  # by author: the round in which it was found out
        self._vouches: dict[bytes, tuple[Vouch, int]] = {}
        self._trials: list[int] = []  # the slots of this peer's first and last

    def arrive(self, block: Block, deal: Deal) -> None:
        """The replica is at that block."""
        if not self._rules.receipt_tokens:
            return
        self._deals[block.id] = deal, block.standing
        if len(self._deals) > self._rules.staleness + 2 * TRIAL_ROUNDS:
            del self._deals[next(iter(self._deals))]
        if block.rollback:
            self._deals = {block.id: (deal, block.standing)}
            self._landed.clear()
        dealers = {
            base: self._dealer(base) for base in self._deals.keys() & (one.base for one in block.updates)
        }
        for update in block.updates:
            if update.base in dealers:
                dealer, tokens = dealers[update.base], block.tokens_of(update, self._rules)
                hand = dealer.hand_of(update) if dealer else None
                claim = Claim(update.author, update.author, update.slot, hand, tokens, update.receipt)
                self._landed.append((block.round, claim))

    def _dealer(self, base: bytes) -> Dealer | None:
        return dealer_of(*self._deals[base], self._manifest)

    def trial_hand(self, applicant: bytes, base: bytes, slot: int) -> Hand | None:
        dealer = self._dealer(base)
        return dealer.hand_for(trial_seed(applicant, base), slot, ()) if dealer else None

    def _shown(self, applicant: Applicant) -> tuple[Claim, ...]:
        claims = []
        for trial in applicant.trials.values():
            if trial.base in self._deals and (base := self._ledger.tree.blocks.get(trial.base)):
                samples = len(claimed_samples(trial.receipt))
                key, tokens = trial.author, covered_tokens(trial.tokens, samples, self._ledger.current)
                hand = self.trial_hand(key, base.id, trial.slot)
                claim = Claim(key, trial_seed(key, base.id), trial.slot, hand, tokens, trial.receipt)
                claims += [claim] * (trial.slot == base.round + 1)
        return tuple(claims)

    def cases(self) -> Cases:
        head, votes = self._ledger.head, self._ledger.votes
        landed = tuple(claim for round_, claim in self._landed if round_ > head.round - CLAIM_ROUNDS)
        self._landed.clear()
        accusers = defaultdict(list)
        for one in head.standing.accusations:
            if one.finding.offence == "unassigned" and one.finding.accused not in self._short:
                accusers[one.finding.accused].append(one.accuser)
        self._vouches = {
            key: (vouch, at)
            for key, (vouch, at) in self._vouches.items()
            if key in self._applicants.queue and head.round - at < APPROVAL_ROUNDS // 2
        }
        ready = (
            self._shown(one)
            for key, one in self._applicants.queue.items()
            if key not in self._vouches and head.round - one.since >= TRIAL_ROUNDS
        )
        steps = {key: 8 * votes.of(keys) // (votes.too_few_to_judge + 1) for key, keys in accusers.items()}
        accused = sorted(steps.items(), key=lambda pair: -pair[1])
        return Cases(
            tuple(one for one in landed if one.author not in self._short),
            tuple(accused),
            tuple(filter(None, ready)),
        )

    def take(self, verdicts: Verdicts) -> None:
        round_ = self._ledger.head.round
        self._short = {key: at for key, at in self._short.items() if round_ - at < FINDING_ROUNDS // 4}
        self._short |= dict.fromkeys(verdicts.short, round_)
        self._vouches |= {vouch.applicant: (vouch, round_) for vouch in verdicts.vouches}
        for key in verdicts.refused:
            self._applicants.dismiss(key)

    @property
    def findings(self) -> Iterable[Finding]:
        return (Finding(key, "unassigned") for key in self._short)

    def unlogged_vouches(self, standing: Standing) -> tuple[Vouch, ...]:
        logged = {one.vouch for one in standing.approvals if one.member == self._identity.key}
        return tuple(vouch for vouch, _ in self._vouches.values() if vouch not in logged)[
            :MAX_FINDINGS_PER_UPDATE
        ]

    def is_trial_due(self, head: Block) -> bool:
        is_open = bool(head.standing.workers) and not (
            head.standing.settings.is_closed or head.is_last(self._rules)
        )
        return is_open and self._trials[-1:] != [head.round + 1]

    def apply(self, trained: jobs.Trained, slot: int, base: Block) -> None:
        """Sends a trial, and tells the user how far the probation is."""
        is_going_on = self._trials and 0 < slot - self._trials[-1] <= self._rules.staleness
        self._trials = [self._trials[0] if is_going_on else slot, slot]
        level = stamp_level(self._manifest.id, self._identity.key, trained.stamp)
        trial = Trial(self._manifest.id, base.id, slot, trained.tokens, trained.receipt, trained.stamp, level)
        self._applicants.send(self._identity.sign(trial))
        approval = approval_of(self._ledger.head.standing, self._identity.key, self._rules)
        self._report(
            Probation(base.round, min(slot - self._trials[0], TRIAL_ROUNDS), TRIAL_ROUNDS, round(approval, 2))
        )
