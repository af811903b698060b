"""How far a payload points the same way as a gradient or a momentum, at about the cost of reading it.

Each segment counts alike, so no tensor's scale decides, and a random payload scores a standard normal value.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .basis import SEGMENT, patterns
from .layout import Layout
from .whitening import whiten

SAMPLED_ENTRIES = 16_384  # more would add cost, and no certainty that matters


class Probe(NamedTuple):
    """Some of a payload's coefficients."""

    segments: Tensor
    rows: Tensor  # of the pattern table
    signs: Tensor


def probe_of(layout: Layout, *payloads: bytes) -> Probe:
    """A payload that does not decode has no coefficients, and scores 0."""
    return Probe(*map(torch.cat, zip(*(_sampled(layout, payload) for payload in payloads), strict=True)))


def _sampled(layout: Layout, payload: bytes) -> Probe:
    entries = layout.entries_of(payload)
    if entries is None or not len(entries):
        return Probe(*torch.zeros(3, 0, dtype=torch.int64))
    entries = entries[:: -(-len(entries) // SAMPLED_ENTRIES)]
    return Probe(
        entries // (2 * SEGMENT), payload[0] * SEGMENT + (entries >> 1) % SEGMENT, 1 - 2 * (entries & 1)
    )


def overlap(layout: Layout, one: bytes, other: bytes) -> float:
    """The share of coefficients that two payloads have in common."""
    if one[0] != other[0]:
        return 0.0
    first, second = map(layout.entries_of, (one, other))
    if first is None or second is None:
        return 0.0
    return int(torch.isin(first, second).sum()) / max(1, len(first), len(second))


def _score(probe: Probe, values: Tensor) -> float:
    """`values` is (entries, SEGMENT): each coefficient's segment."""
    projections = (values * patterns(values.device).view(-1, SEGMENT)[probe.rows]).sum(1)
    votes = (projections / values.norm(dim=1)).nan_to_num_(0, 0, 0) * probe.signs
    return float(votes.sum() / votes.norm().clamp_min(1))


def agreement_with_momentum(probe: Probe, momentum: Tensor) -> float:
    """Positive if the payload's step lowers the loss on the samples of the last hundred rounds or so."""
    return _score(probe, momentum.view(-1, SEGMENT)[probe.segments.to(momentum.device)].float().cpu())


def whitened(layout: Layout, grads: dict[str, Tensor]) -> dict[str, Tensor]:
    """In place, if the run whitens: what sets a batch apart lies in the directions that whitening lifts."""
    for region in layout.regions:
        if layout.recipe.whiten and region.is_matrix and region.name in grads:
            grads[region.name] = grads[region.name].to_dense().contiguous()
            tall = region.tall(grads[region.name])
            wide = tall.float()
            tall.copy_(whiten(wide[None] / wide.norm().clamp_min(1e-30))[0])
    return grads


def agreements_with_gradient(
    layout: Layout, probes: Sequence[Probe], grads: Mapping[str, Tensor]
) -> list[float]:
    segments, places = torch.cat([probe.segments for probe in probes]).unique(return_inverse=True)
    values = torch.zeros(len(segments), SEGMENT)
    bounds = torch.searchsorted(
        segments, torch.tensor([region.end // SEGMENT for region in layout.regions])
    ).tolist()
    for region, first, last in zip(layout.regions, [0, *bounds], bounds, strict=False):
        if first < last and region.name in grads:
            flat = region.tall(grads[region.name].to_dense()).reshape(-1)
            table = (F.pad(flat, (0, -region.size % SEGMENT)) if region.size % SEGMENT else flat).view(
                -1, SEGMENT
            )
            values[first:last] = (
                table[(segments[first:last] - region.start // SEGMENT).to(flat.device)].float().cpu()
            )
    parts = places.split([len(probe.segments) for probe in probes])
    return [_score(probe, values[part]) for probe, part in zip(probes, parts, strict=True)]
