"""Receipts with no model: a sample's is a hash, which a machine knows only if it has trained on it."""

from dataclasses import replace
from hashlib import sha512
from random import Random

from ..audit.examiner import Examiner, Stamper
from ..core import jobs
from ..ledger.evidence import Claim
from ..protocol.work import receipt_for

HONEST_AGREEMENT, SPREAD = 0.78, 0.06  # as measured on a real model


def true_receipt(seed: bytes, slot: int, sample: int) -> bytes:
    return sha512(seed + f"{slot} {sample}".encode()).digest()


class Checks:
    def __init__(self, run: bytes, me: bytes, sample_seconds: float, random: Random) -> None:
        self._sample_seconds, self._random, self._clock = sample_seconds, random, 0.0
        self.examiner = Examiner(me, self._agreement, lambda: self._clock, random)
        self._stamper = Stamper(run, me, 0)
        self.trained_seconds = 0.0

    def _agreement(self, claim: Claim, sample: int) -> float:
        self._clock += self._sample_seconds
        is_true = receipt_for(claim.receipt, sample) == true_receipt(claim.seed, claim.slot, sample)
        return self._random.gauss(HONEST_AGREEMENT * is_true, SPREAD)

    def after_batch(self, job: jobs.Train, trained: jobs.Trained) -> jobs.Trained:
        receipt = b"".join(true_receipt(job.sample_seed, job.slot, at) for at in range(trained.samples))
        if job.is_trial:
            return replace(trained, receipt=receipt, stamp=self._stamper.search(lambda: False))
        self.trained_seconds += (seconds := trained.samples * self._sample_seconds)
        return replace(trained, receipt=receipt, verdicts=self.examiner.review(job.cases, seconds))
