"""Spends a small share of a peer's time on other peers' updates."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from ..optim.probe import agreement_with_momentum, agreements_with_gradient, overlap, probe_of
from ..protocol.errors import FormatError
from ..protocol.limits import MIB
from ..protocol.standing import Evidence, Finding, Offence
from ..store.blobs import BlobMissing
from ..train.data.sampling import Draw
from ..train.device import is_out_of_memory, mixed_precision
from ..train.learner import Learner
from ..train.spec import TaskSpec
from ..train.tasks.language import LanguageObjective
from . import dossier as rules
from .dossier import WINDOW, Dossier

TIME_SHARE = 0.03
ADVANCE_ROUNDS = 50  # of budget that a suspicion may borrow
KEPT_BYTES = 256 * MIB
MOST_WATCHED = 32
WATCHED_UPDATES = 500  # then an author makes room for another, in a swarm too large to watch whole
SAME_PAYLOAD = 0.9
SAMPLES_PER_AUDITED = 64


class Auditor:
    def __init__(self, learner: Learner, me: bytes) -> None:
        manifest = learner.manifest
        self._learner, self._me, self._grace = learner, me, manifest.rules.grace_seconds
        self._faults = manifest.rules.faults
        self._capacity = max(4, min(MOST_WATCHED, KEPT_BYTES // (2 * WINDOW * manifest.payload_bytes)))
        # On private data an honest peer may well disagree with everyone, and nobody else has its samples.
        self._shares_data = not TaskSpec.of(manifest).private
        self._can_redraw = self._shares_data and isinstance(learner.objective, LanguageObjective)
        self._dossiers: dict[bytes, Dossier] = {}
        self.findings: dict[bytes, Offence] = {}
        self._random = random.SystemRandom()  # a cheat must not know which samples will be checked
        self._turn = 0
        self.trained_seconds = self.spent_seconds = self._credit = 0.0

    def review(
        self, landed: Sequence[Evidence], barred: frozenset[bytes], trained_seconds: float
    ) -> list[Finding]:
        """Call it after each batch, with the updates that have landed since. Returns all open findings."""
        started = time.perf_counter()
        allowance = TIME_SHARE * trained_seconds
        self._credit = min(self._credit + allowance, ADVANCE_ROUNDS * allowance)
        for author in barred & (self._dossiers.keys() | self.findings.keys()):
            self._dossiers.pop(author, None)
            self.findings.pop(author, None)
            self._forget_twin(author)
        for evidence in self._random.sample(landed, len(landed)) if len(self._dossiers) < 2 else landed:
            if evidence.author not in barred and evidence.author not in self.findings:
                self._file(evidence)
        may_borrow = self._credit > -ADVANCE_ROUNDS * allowance
        if self._shares_data and may_borrow:
            self._probe()
        if self._can_redraw and may_borrow:
            self._redraw()
        spent = time.perf_counter() - started
        self._credit -= spent
        self.trained_seconds, self.spent_seconds = (
            self.trained_seconds + trained_seconds,
            self.spent_seconds + spent,
        )
        return [Finding(author, offence) for author, offence in self.findings.items()]

    def _others(self, author: bytes) -> list[Dossier]:
        return [dossier for key, dossier in self._dossiers.items() if key != author]

    def _find(self, author: bytes, offence: Offence) -> None:
        if author != self._me:
            self.findings[author] = offence
            del self._dossiers[author]
            self._forget_twin(author)

    def _forget_twin(self, author: bytes) -> None:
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
        return len(self._dossiers) < self._capacity

    def _file(self, evidence: Evidence) -> None:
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
                    if abs(gap := evidence.arrived - old.arrived) > 2 * self._grace:
                        (dossier if gap > 0 else other).late_copies += 1
                    else:
                        dossier.twins[author] += 1
                        other.twins[evidence.author] += 1
        own = self._dossiers.get(self._me)
        if own and rules.has_many_twins(own, self._faults):
            return  # so honest work repeats in this run, as it does on next to no data
        for author, one in list(self._dossiers.items()):
            if one.late_copies >= rules.COPIES or rules.has_many_twins(one, self._faults):
                self._find(author, "copied")

    def _is_twin(self, one: Evidence, other: Evidence) -> bool:
        if one.payload == other.payload:
            return True
        return self._credit > 0 and overlap(self._learner.layout, one.payload, other.payload) > SAME_PAYLOAD

    def _probe(self) -> None:
        """Scores the author that has waited longest, and every one that looks poor."""
        momentum = self._learner.compressor.state_dict()["momentum"]
        fresh = {key: one for key, one in self._dossiers.items() if key != self._me and one.seen > one.probed}
        if not (fresh and len(momentum)):
            return
        best = max((one.agreement for one in self._dossiers.values() if one.agreements), default=0.0)
        poor = [key for key, one in fresh.items() if one.agreements and one.agreements[-1] < best / 6]
        for author in {max(fresh, key=lambda key: fresh[key].seen - fresh[key].probed), *poor[:4]}:
            dossier = fresh[author]
            dossier.probed = dossier.seen
            probe = probe_of(self._learner.layout, dossier.recent[-1].payload)
            dossier.agreements.append(agreement_with_momentum(probe, momentum))
            if rules.is_useless(dossier, self._others(author)):
                self._find(author, "useless")

    def _next_to_redraw(self) -> bytes | None:
        """Both sides of a dispute; else, in turn, the likeliest cheat and someone to compare it with."""
        ready = {
            key: one
            for key, one in self._dossiers.items()
            if len(one.recent) == 2 * WINDOW and one.seen > one.fitted
        }
        disputed = [
            key for key, one in ready.items() if len(one.fits) < rules.FITS and ready.keys() & one.disputes
        ]
        if disputed:
            return min(disputed, key=lambda key: len(ready[key].fits))
        if self._credit <= 0 or len(ready) < 2:
            return None
        self._turn += 1
        open_ = [
            key
            for key, one in ready.items()
            if key != self._me and not rules.is_cleared(one, self._others(key))
        ]
        if open_ and self._turn % 2:
            return min(open_, key=lambda key: ready[key].agreement)
        return min(ready, key=lambda key: ready[key].fitted)

    def _redraw(self) -> None:
        if (author := self._next_to_redraw()) is None:
            return
        dossier = self._dossiers[author]
        dossier.fitted = dossier.seen
        with suppress(BlobMissing, FormatError):
            if (fit := self._fit(dossier)) is not None:
                dossier.fits.append(fit)
        for key in (author, *dossier.disputes):
            if suspect := self._dossiers.get(key):
                partners = [self._dossiers[one] for one in suspect.disputes if one in self._dossiers]
                if any(
                    rules.falls_short(suspect.fits, one.fits, rules.SURE_IN_A_DISPUTE) for one in partners
                ):
                    self._find(key, "copied")
                elif rules.falls_short(
                    suspect.fits, rules.reference_fits(suspect, self._others(key)), rules.SURE
                ):
                    self._find(key, "unassigned")

    def _fit(self, dossier: Dossier) -> float | None:
        """How much better some of a batch's samples suit the author's later updates than its earlier ones.

        A gradient stays in its author's momentum for many rounds, and all that samples share cancels out.
        """
        learner, objective = self._learner, self._learner.objective
        history = sorted(dossier.recent, key=lambda evidence: evidence.slot)
        audited = history[WINDOW]
        claimed = max(1, audited.tokens // objective.sample_tokens)
        count = max(
            1,
            min(
                learner.micro_batch,
                learner.manifest.rules.token_cap // objective.sample_tokens // SAMPLES_PER_AUDITED,
                claimed,
            ),
        )
        first = self._random.randrange(claimed - count + 1)
        draw = Draw(learner.manifest.id, audited.author, audited.slot, is_audit=True)
        try:
            with mixed_precision(learner.device):
                loss, _ = objective.loss(objective.batch(draw, range(first, first + count)))
            loss.backward()
            grads = {name: one.grad for name, one in learner.parameters.items() if one.grad is not None}
            probes = [probe_of(learner.layout, evidence.payload) for evidence in history]
            scores = agreements_with_gradient(learner.layout, probes, grads)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        finally:
            learner.drop_gradients()
        return fmean(scores[WINDOW:]) - fmean(scores[:WINDOW])
