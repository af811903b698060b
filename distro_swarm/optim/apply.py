"""The shared half of the optimizer: a round's payloads become the same step everywhere."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .backend import CPU, backend_for
from .basis import PATTERN_NORM
from .contribution import Contribution
from .layout import Layout, Region
from .steps import MAX_CONTRIBUTIONS, MAX_WEIGHT, SMALLEST, Ballot, Move

FRESH_ROUNDS = 4  # staler updates count for less


class Step(NamedTuple):
    """What a round does to the weights. It can be made on some of them at a time, to the same bits."""

    layout: Layout
    ballots: list[Ballot]
    rate: float
    decay: float
    unit: float

    def _keep(self, region: Region) -> float:
        decay = self.decay if region.decay is None else region.scale * region.decay
        return max(0.5, 1 - self.rate * decay) if region.is_matrix else 1

    @torch.no_grad()
    def make(self, parts: Iterable[tuple[Region, Tensor]]) -> None:
        """The tensors are contiguous, and in the order of their regions."""
        moves = [
            Move(
                region,
                weights,
                range(region.lines),
                _fp32(self._keep(region)),
                _fp32(self.unit * region.gain),
            )
            for region, weights in parts
        ]
        backend_for(moves[0].weights.device, self.layout.parameters).step(moves, self.ballots)


def step_of(
    layout: Layout, contributions: Sequence[Contribution], rate: float, weight_decay: float | None = None
) -> Step | None:
    """None if no payload is valid. The weight decay is by default the recipe's."""
    if len(contributions) > MAX_CONTRIBUTIONS:
        raise ValueError(f"a round holds at most {MAX_CONTRIBUTIONS} contributions, not {len(contributions)}")
    if not 0 <= rate < math.inf:
        raise ValueError(f"the rate must be finite and not negative, not {rate}")
    indexed = backend_for(CPU, layout.parameters).index(
        [(layout.code_of(len(c.payload)), c.payload) for c in contributions]
    )
    valid = [(c, one) for c, one in zip(contributions, indexed, strict=True) if one]
    if not valid:
        return None
    most = max(1, *(c.tokens for c, _ in valid))
    counts = [one.code.count for _, one in valid]
    usual = median_high(counts)
    shares = [_limited(_share(c.tokens, most), one.code.count, usual) for c, one in valid]
    ballots = [
        Ballot(one, _discounted(share, c.staleness)) for (c, one), share in zip(valid, shares, strict=True)
    ]
    # Payloads are nearly orthogonal, so their sum grows as the root of the sum of squares.
    energy = sum(count * share * share for count, share in zip(counts, shares, strict=True))
    rate *= layout.recipe.shortening(shares)
    unit = rate * math.sqrt(layout.parameters / energy) / PATTERN_NORM
    decay = layout.recipe.weight_decay if weight_decay is None else weight_decay
    return Step(layout, ballots, rate, decay, unit)


@torch.no_grad()
def apply_round(
    layout: Layout,
    weights: Mapping[str, Tensor],
    contributions: Sequence[Contribution],
    rate: float,
    weight_decay: float | None = None,
) -> None:
    """Steps `weights` in place, to the same bits on any device and for any order of the contributions.

    Any bytes are accepted: a malformed or empty payload is left out. No payload can move the weights
    further than an honest one does, which alone is a step of RMS `rate` × each parameter's gain.
    """
    dense = {region.name: weights[region.name].contiguous() for region in layout.regions}
    for region in layout.regions:
        region.check(dense[region.name])
    if not (step := step_of(layout, contributions, rate, weight_decay)):
        return
    step.make((region, dense[region.name]) for region in layout.regions)
    torch.autograd.graph.increment_version(dense.values())  # autograd cannot see a kernel's writes
    for name, tensor in dense.items():
        if tensor is not weights[name]:
            weights[name].copy_(tensor)


def _share(tokens: int, most: int) -> int:
    """A payload has no magnitudes, and its signal grows as the root of its tokens."""
    return max(1, math.isqrt(MAX_WEIGHT**2 * max(tokens, 0) // most))


def _limited(share: int, count: int, usual: int) -> int:
    """So that a peer gains no larger part of the step by sending more than the others."""
    return max(1, math.isqrt(share * share * usual // max(count, usual)))


def _discounted(share: int, staleness: int) -> int:
    return max(1, math.isqrt(share * share * FRESH_ROUNDS // max(staleness, FRESH_ROUNDS)))


def _fp32(factor: float) -> float:
    return float(np.float32(factor)) if factor >= SMALLEST else 0.0
