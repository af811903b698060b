"""What an auditor knows about each author, and when that amounts to a finding.

Every test is relative to the other authors, and abstains where honest work could not be told apart.
"""

import math
import statistics
from bisect import bisect
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ..ledger.evidence import Evidence

HISTORY = 20  # updates that an audited batch is looked for in
AGREEMENTS = 16
RANDOM_MEAN = 0.75  # three standard errors above what random payloads average
REVERSED_MEAN = 2.0  # over four standard errors below it, however few tokens an author claims
CLEAR_SIGNAL = 5.0  # what honest work of that size must score, before less counts against anyone
FLIPS = 5
COPIES = 3
FITS = 64
URGENT_FITS = 8
SUSPECT_SHARE = 0.7  # of the agreement that its claim should give
SHORT_SHARE = 0.5  # of the usual fit; a peer that trains on a share s of its claim reaches about √s
SURE, SURE_OF_A_SUSPECT = 4.5, 3.0  # in standard errors; against a suspect there is other evidence too
LEAST_SPREAD = 0.33  # a little above the sampling error of one fit


@dataclass
class Dossier:
    recent: deque[Evidence] = field(default_factory=lambda: deque(maxlen=HISTORY))
    seen: int = 0
    probed: int = 0  # `seen`, at the last agreement
    fitted: int = 0  # and at the last fit
    agreements: deque[float] = field(default_factory=lambda: deque(maxlen=AGREEMENTS))
    fits: deque[float] = field(default_factory=lambda: deque(maxlen=FITS))  # to its assigned samples
    late_copies: int = 0
    twins: Counter[bytes] = field(
        default_factory=Counter
    )  # authors of equal updates that came at the same time

    @property
    def tokens(self) -> float:
        return statistics.median(evidence.tokens for evidence in self.recent)

    @property
    def agreement(self) -> float:
        return statistics.fmean(self.agreements) if self.agreements else math.inf

    @property
    def disputes(self) -> list[bytes]:
        return [author for author, count in self.twins.items() if count >= COPIES]


def _usual(others: Sequence[Dossier]) -> Dossier | None:
    """The median by tokens, which many small identities cannot move."""
    measured = sorted((other for other in others if other.agreements), key=lambda other: other.agreement)
    tokens = list(accumulate(other.tokens for other in measured))
    return measured[bisect(tokens, tokens[-1] / 2)] if measured else None


def is_useless(dossier: Dossier, others: Sequence[Dossier]) -> bool:
    """Its updates point against everyone's gradients, or nowhere."""
    if not (usual := _usual(others)) or len(dossier.agreements) < FLIPS:
        return False
    if usual.agreement < CLEAR_SIGNAL:
        return False
    if max(list(dossier.agreements)[-FLIPS:]) < -usual.agreement / 4:
        return True
    expected = usual.agreement * math.sqrt(min(1.0, dossier.tokens / usual.tokens))
    if max(latest := list(dossier.agreements)[-FLIPS:]) < 0 and statistics.fmean(latest) < -REVERSED_MEAN:
        return True
    return (
        len(dossier.agreements) == AGREEMENTS and expected >= CLEAR_SIGNAL and dossier.agreement < RANDOM_MEAN
    )


def has_many_twins(dossier: Dossier, faults: int) -> bool:
    """The faulty can copy an honest author, but cannot make it the twin of more than f."""
    # Once may be chance: on the first weights, large batches give much the same gradient.
    return sum(count > 1 for count in dossier.twins.values()) > max(1, faults)


def is_suspect(dossier: Dossier, others: Sequence[Dossier]) -> bool:
    """Its updates are noisier than its claim allows. So are a newcomer's, so this is no finding."""
    if not (usual := _usual(others)) or len(dossier.agreements) < 2:
        return False
    expected = usual.agreement * math.sqrt(min(1.0, dossier.tokens / usual.tokens))
    return expected >= CLEAR_SIGNAL / 2 and dossier.agreement < SUSPECT_SHARE * expected


def comparable(dossier: Dossier, others: Sequence[Dossier]) -> list[Dossier]:
    """Samples show less in a larger batch, so only batches at least as large are a fair comparison."""
    return [one for one in others if one.tokens >= 0.9 * dossier.tokens and not is_suspect(one, others)]


def reference_fits(dossier: Dossier, others: Sequence[Dossier]) -> list[float]:
    return [fit for other in comparable(dossier, others) for fit in other.fits]


def falls_short(fits: Sequence[float], reference: Sequence[float], sure: float) -> bool:
    """Whether assigned samples show clearly in `reference`, and far less in `fits`."""
    if not (fits and reference):
        return False
    usual = statistics.fmean(reference)
    spread = max(statistics.stdev(reference) if len(reference) >= 4 else 0, LEAST_SPREAD)
    # A sample that a lazy peer did train on shows very strongly, and must not make up for the rest.
    mean = statistics.fmean(min(fit, usual + spread) for fit in fits)
    error = spread * math.sqrt(1 / len(fits) + 1 / len(reference))
    return mean < SHORT_SHARE * usual and usual - mean > sure * error and usual > sure * error


def is_unassigned(dossier: Dossier, others: Sequence[Dossier]) -> bool:
    sure = SURE_OF_A_SUSPECT if is_suspect(dossier, others) else SURE
    return falls_short(dossier.fits, reference_fits(dossier, others), sure)


def is_cleared(dossier: Dossier, others: Sequence[Dossier]) -> bool:
    """Or not worth borrowing any more time for."""
    reference = reference_fits(dossier, others)
    return len(dossier.fits) >= URGENT_FITS or (
        bool(dossier.fits and reference)
        and statistics.fmean(dossier.fits) > 0.6 * statistics.fmean(reference)
    )
