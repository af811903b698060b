"""Spends a small share of a peer's time on other peers' updates."""

import random
import time
from collections.abc import Iterable, Sequence

from ..ledger.evidence import FIRST_AUDITED_SLOT, Evidence, assigned_basis
from ..optim.probe import agreement_with_momentum, overlap, probe_of
from ..protocol.limits import MIB
from ..protocol.standing import Finding, Offence
from ..train.learner import Learner
from ..train.spec import TaskSpec
from ..train.tasks.language import LanguageObjective
from . import dossier as rules
from .dossier import HISTORY, Dossier
from .redraw import fit_to_samples

TIME_SHARE, SHARE_BESIDE_RECEIPTS = 0.025, 0.015
SAVED_ROUNDS = 50  # of budget; once that much is unspent, someone is checked without a reason
ADVANCE_ROUNDS = 100  # of budget that a suspicion may borrow
PROBES_IN_DEBT = 0.1
REDRAW_CHANCE = 0.6  # so that some auditors go first, and their findings spare the rest the work
KEPT_BYTES = 512 * MIB
MOST_WATCHED = 32
ACCUSED_UPDATES = 8
MOST_URGENT = 4  # after one batch
WATCHED_UPDATES = 500  # then an author makes room for another, in a swarm too large to watch whole
SAME_PAYLOAD = 0.9
COMPARABLE_SIZES = 1.4
CLEAR_BYTES = 2_048  # of payloads, in which honest work shows


class Auditor:
    def __init__(self, learner: Learner, me: bytes) -> None:
        manifest = learner.manifest
        self._learner, self._me = learner, me
        self._faults, self._has_receipts = manifest.rules.faults, bool(manifest.rules.receipt_tokens)
        self._accused: frozenset[bytes] = frozenset()  # by others, so this peer looks at them first
        self._capacity = max(4, min(MOST_WATCHED, KEPT_BYTES // (HISTORY * manifest.payload_bytes)))
        # On private data an honest peer may well disagree with everyone, and nobody else has its samples.
        self._shares_data = not TaskSpec.of(manifest).private
        self._can_redraw = self._shares_data and isinstance(learner.objective, LanguageObjective)
        self._dossiers: dict[bytes, Dossier] = {}
        self._payload_bytes = manifest.payload_bytes  # when the dossiers were begun
        self._standing_as_of: tuple[int, float | None] = 0, None
        self.findings: dict[bytes, Offence] = {}
        self._random = random.SystemRandom()  # a cheat must not know which samples will be checked
        self.trained_seconds = self.spent_seconds = self._credit = 0.0

    def review(
        self,
        landed: Sequence[Evidence],
        barred: frozenset[bytes],
        trained_seconds: float,
        accused: frozenset[bytes] = frozenset(),
    ) -> list[Finding]:
        """Call it after each batch, with the updates that have landed since. Returns all open findings."""
        started, standing = time.perf_counter(), self._learner.standing
        allowance, self._accused = (
            (SHARE_BESIDE_RECEIPTS if self._has_receipts else TIME_SHARE) * trained_seconds,
            accused,
        )
        self._credit = min(self._credit + allowance, SAVED_ROUNDS * allowance)
        self._follow_payload_size()
        if self._standing_as_of != (as_of := (standing.rolled_back_at, standing.settings.lr)):
            self._standing_as_of = as_of
            self._dossiers.clear()  # scores from before do not compare
        for author in barred & (self._dossiers.keys() | self.findings.keys()):
            self.findings.pop(author, None)
            self._forget(author)
        for evidence in self._random.sample(landed, len(landed)) if len(self._dossiers) < 2 else landed:
            if evidence.author not in barred and evidence.author not in self.findings:
                self._file(evidence)
        if self._shares_data and (self._credit > 0 or self._random.random() < PROBES_IN_DEBT):
            self._probe()
        if self._shares_data and self._credit > -ADVANCE_ROUNDS * allowance:
            self._score(self._urgent()[:MOST_URGENT])
        is_turn = self._random.random() < REDRAW_CHANCE
        # Receipts show sooner who trains too little, but not which of two equal updates is the copy.
        may_borrow = not self._has_receipts or any(one.disputes for one in self._dossiers.values())
        advance = ADVANCE_ROUNDS * TIME_SHARE * trained_seconds if may_borrow else 0
        if self._can_redraw and is_turn and self._credit > -advance:
            self._redraw(is_spare=self._credit >= SAVED_ROUNDS * allowance and not self._has_receipts)
        spent = time.perf_counter() - started
        self._credit -= spent
        self.trained_seconds += trained_seconds
        self.spent_seconds += spent
        return [Finding(author, offence) for author, offence in self.findings.items()]

    def _follow_payload_size(self) -> None:
        """Smaller payloads score less, so honest peers would fall short of earlier scores."""
        size = self._learner.payload_bytes or self._payload_bytes
        if max(size, self._payload_bytes) > COMPARABLE_SIZES * min(size, self._payload_bytes):
            self._payload_bytes = size
            self._dossiers.clear()

    def _others(self, author: bytes) -> list[Dossier]:
        return [dossier for key, dossier in self._dossiers.items() if key != author]

    def _find(self, author: bytes, offence: Offence) -> None:
        if author != self._me:
            self.findings[author] = offence
            self._forget(author)

    def _forget(self, author: bytes) -> None:
        self._dossiers.pop(author, None)
        for dossier in self._dossiers.values():
            dossier.twins.pop(author, None)

    def _has_room(self, newest: Evidence) -> bool:
        if len(self._dossiers) >= self._capacity:
            for author, dossier in list(self._dossiers.items()):
                if (
                    dossier.seen > WATCHED_UPDATES
                    or newest.slot - dossier.recent[-1].slot > WATCHED_UPDATES // 8
                ):
                    del self._dossiers[author]
        return len(self._dossiers) < self._capacity * (2 if newest.author in self._accused else 1)

    def _file(self, evidence: Evidence) -> None:
        basis = assigned_basis(self._learner.manifest, evidence.author, evidence.slot)
        if basis not in (None, evidence.payload[0]) and len(evidence.payload) > 1:  # one byte moves nothing
            self._find(evidence.author, "copied")
            return
        if evidence.author not in self._dossiers and not self._has_room(evidence):
            return
        dossier = self._dossiers.setdefault(evidence.author, Dossier())
        if any(old.slot == evidence.slot for old in dossier.recent):  # landed again after a reorganisation
            return
        dossier.recent.append(evidence)
        dossier.seen += 1
        for author, other in self._dossiers.items():
            for old in other.recent if other is not dossier else ():
                if old.payload[0] == evidence.payload[0] and self._is_twin(old, evidence):
                    # A quick copier can overtake the original, so only a long gap says which is which.
                    if abs(gap := evidence.arrived - old.arrived) > 2 * self._learner.rules.grace_seconds:
                        (dossier if gap > 0 else other).late_copies += 1
                    else:
                        dossier.twins[author] += 1
                        other.twins[evidence.author] += 1
        own = self._dossiers.get(self._me)
        # Where work admits, any number of identities may copy one, so only a late copy counts.
        faults = len(self._dossiers) if self._learner.rules.by_work else self._faults
        if own and rules.has_many_twins(own, faults):
            return  # so honest work repeats in this run, as it does on next to no data
        for author, one in list(self._dossiers.items()):
            if one.late_copies >= rules.COPIES or rules.has_many_twins(one, faults):
                self._find(author, "copied")

    def _is_twin(self, one: Evidence, other: Evidence) -> bool:
        if one.payload == other.payload:
            return True
        return self._credit > 0 and overlap(self._learner.layout, one.payload, other.payload) > SAME_PAYLOAD

    @property
    def _pooled(self) -> int:
        """Updates in one score. Payloads that have shrunk show too little one by one."""
        wanted = min(CLEAR_BYTES, self._learner.manifest.payload_bytes)
        return min(HISTORY, max(1, round(wanted / self._payload_bytes)))

    def _unprobed(self) -> dict[bytes, Dossier]:
        others = ((key, one) for key, one in self._dossiers.items() if key != self._me)
        return {key: one for key, one in others if one.seen - one.probed >= self._pooled}

    def _probe(self) -> None:
        """Scores the author that has waited longest, and every one that looks poor."""
        if fresh := self._unprobed():
            best = max((one.agreement for one in self._dossiers.values() if one.agreements), default=0.0)
            poor = [key for key, one in fresh.items() if one.agreements and one.agreements[-1] < best / 6]
            poor.sort(key=lambda key: fresh[key].probed - fresh[key].seen)
            self._score({max(fresh, key=lambda key: fresh[key].seen - fresh[key].probed), *poor[:4]})

    def _urgent(self) -> list[bytes]:
        """Those that are new, look random or last pointed the wrong way, and now and then the accused."""
        return [
            key
            for key, one in self._unprobed().items()
            if not one.agreements
            or one.agreements[-1] < 0
            or (len(one.agreements) < rules.AGREEMENTS and one.agreement < rules.RANDOM_MEAN)
            or (key in self._accused and one.seen - one.probed >= ACCUSED_UPDATES)
        ]

    def _score(self, authors: Iterable[bytes]) -> None:
        momentum = self._learner.compressor.state_dict()["momentum"]
        for author in authors if len(momentum) else ():
            dossier = self._dossiers[author]
            dossier.probed = dossier.seen
            latest = list(dossier.recent)[-self._pooled :]
            probe = probe_of(self._learner.layout, *(evidence.payload for evidence in latest))
            dossier.agreements.append(agreement_with_momentum(probe, momentum))
            if rules.is_useless(dossier, self._others(author)):
                self._find(author, "useless")

    def _next_to_redraw(self, is_spare: bool) -> bytes | None:
        """Both sides of a dispute; else a suspect and someone to compare it with; else whoever is due."""
        ready = {
            key: one
            for key, one in self._dossiers.items()
            if len(one.recent) == HISTORY
            and one.seen > one.fitted
            and one.recent[0].slot >= FIRST_AUDITED_SLOT
        }
        disputed = [
            key for key, one in ready.items() if len(one.fits) < rules.FITS and ready.keys() & one.disputes
        ]
        if disputed:
            return min(disputed, key=lambda key: len(ready[key].fits))
        suspects = [
            key
            for key, one in ready.items()
            if key != self._me
            and rules.is_suspect(one, self._others(key))
            and not rules.is_cleared(one, self._others(key))
        ]
        if suspects:
            key = min(suspects, key=lambda key: (len(ready[key].fits), ready[key].agreement))
            if len(rules.reference_fits(ready[key], self._others(key))) > len(ready[key].fits):
                return key
            peers = rules.comparable(ready[key], self._others(key))
            if references := [other for other, one in ready.items() if any(one is peer for peer in peers)]:
                return max(references, key=lambda other: ready[other].agreement)  # this peer, if it can be
        return min(ready, key=lambda key: ready[key].fitted) if is_spare and len(ready) > 1 else None

    def _redraw(self, is_spare: bool) -> None:
        if (author := self._next_to_redraw(is_spare)) is None:
            return
        dossier = self._dossiers[author]
        dossier.fitted = dossier.seen
        unrelated = [
            evidence
            for key, other in self._dossiers.items()
            if key != author and key not in dossier.disputes
            for evidence in other.recent
        ]
        if (fit := fit_to_samples(self._learner, dossier.recent, unrelated, self._random)) is not None:
            dossier.fits.append(fit)
        for key in [key for key, one in self._dossiers.items() if one.fits]:
            suspect, others = self._dossiers[key], self._others(key)
            partners = [self._dossiers[one] for one in suspect.disputes if one in self._dossiers]
            if any(rules.falls_short(suspect.fits, one.fits, rules.SURE_OF_A_SUSPECT) for one in partners):
                self._find(key, "copied")
            elif rules.is_unassigned(suspect, others):
                self._find(key, "unassigned")
