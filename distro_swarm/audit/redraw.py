"""Recomputes a gradient on samples that an author claims, and looks for it in the author's updates."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random
from statistics import fmean

from ..ledger.evidence import Evidence
from ..optim.probe import agreements_with_gradient, probe_of, whitened
from ..optim.transfers import unless_out_of_memory
from ..protocol.errors import FormatError
from ..store.blobs import BlobMissing
from ..train.data.sampling import Draw
from ..train.learner import Learner

CONTROLS = 32
WHOLE_BATCH_ENTRIES = 1_000  # a payload with more coefficients shows a smaller share of a batch as clearly


def fit_to_samples(
    learner: Learner, history: Sequence[Evidence], unrelated: Sequence[Evidence], random: Random
) -> float | None:
    """How much better the samples of its oldest update suit an author's updates than they suit others'.

    A gradient stays in its author's momentum for many rounds, and what all samples share cancels out.
    """
    audited = min(history, key=lambda evidence: evidence.slot)
    controls = [evidence for evidence in unrelated if evidence.slot >= audited.slot]
    if len(controls) < len(history) // 2:
        return None
    controls = random.sample(controls, min(len(controls), CONTROLS))
    layout = learner.layout
    probes = [probe_of(layout, evidence.payload) for evidence in (*history, *controls)]
    claimed = max(1, audited.tokens // learner.objective.sample_tokens)
    stride = min(claimed, max(1, max(len(probe.segments) for probe in probes) // WHOLE_BATCH_ENTRIES))
    draw = Draw(learner.manifest.id, audited.author, audited.slot, is_audit=True, hand=audited.hand)
    with suppress(BlobMissing, FormatError), unless_out_of_memory():
        grads = learner.gradients_on(draw, range(random.randrange(stride), claimed, stride))
        scores = agreements_with_gradient(layout, probes, whitened(layout, grads))
        return fmean(scores[: len(history)]) - fmean(scores[len(history) :])
    return None
