"""What a peer does after each batch: it audits the others, or as an applicant it improves its stamp."""

import secrets
import time
from random import SystemRandom

from ...audit.auditor import Auditor
from ...audit.examiner import STAMP_SHARE, Examiner, Stamper, Verdicts
from ...core import jobs
from ...train.learner import Learner
from ...train.replica import LocalUpdate


class Reviewer:
    def __init__(self, learner: Learner, me: bytes) -> None:
        self._learner, manifest = learner, learner.manifest
        self.auditor = Auditor(learner, me) if manifest.rules.audits and not manifest.stages else None
        self.examiner = Examiner(me, learner.check_receipt, time.perf_counter, SystemRandom())
        self._stamper = Stamper(manifest.id, me, secrets.randbits(60))

    def after_batch(self, job: jobs.Train, update: LocalUpdate, seconds: float) -> jobs.Trained:
        samples, receipt = self._learner.samples, self._learner.receipt
        if job.is_trial:
            until = time.perf_counter() + STAMP_SHARE * seconds
            stamp = self._stamper.search(lambda: time.perf_counter() < until)
            return jobs.Trained(*update, receipt=receipt, stamp=stamp)
        findings = self.auditor.review(job.landed, job.barred, seconds, job.accused) if self.auditor else []
        verdicts = self.examiner.review(job.cases, seconds) if receipt else Verdicts()
        return jobs.Trained(*update, tuple(findings), samples, receipt, verdicts)
