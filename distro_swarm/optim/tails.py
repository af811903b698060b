"""Candidates from each parameter's last segment, where that is partly padding.

A segment with one weight has coefficients an eighth of the usual size, and would never be among the largest.
So they are ranked as if the segment were whole.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .basis import HADAMARD, MASKS, PATTERN_NORM, SEGMENT, patterns
from .groups import Segments
from .layout import Layout
from .transfers import upload

FEWEST_CANDIDATES = 8  # in a sparse payload, more would overshoot on a single weight
FLAT_BELOW = 16  # weights


class Tails:
    """For one payload."""

    def __init__(self, layout: Layout, basis: int) -> None:
        self._basis = basis
        self._count = min(SEGMENT, max(FEWEST_CANDIDATES, SEGMENT * layout.code.count // layout.positions))
        self._found: list[Tensor] = []  # (2, candidates): the ranked sizes and the true ones

    def candidates(self, segments: Segments) -> tuple[Tensor, Tensor]:
        """Entries and ranked sizes."""
        device, (whole, rest) = segments.momentum.device, divmod(segments.regions[0].size, SEGMENT)
        tails = segments.momentum[upload(np.array(segments.firsts) + whole, device), :rest].float()
        values = tails @ patterns(device)[self._basis, :, :rest].T
        ranked = values.abs() * math.sqrt(SEGMENT / rest)
        if rest < FLAT_BELOW:  # these are all about the same size, where a whole segment's scatter
            ranked *= upload(np.abs(HADAMARD @ MASKS[self._basis]) / PATTERN_NORM, device)
        sizes, chosen = ranked.topk(self._count, sorted=False)
        values = values.gather(1, chosen)
        self._found.append(torch.stack([sizes, values.abs()]).view(2, -1))
        starts = upload(np.array([[region.start + whole * SEGMENT] for region in segments.regions]), device)
        return (2 * (starts + chosen) + (values < 0)).view(-1), sizes.view(-1)

    def true_mean(self, sizes: Tensor) -> float:
        """Of the coefficients that were chosen, given their ranked sizes."""
        total = sizes.sum()
        if self._found:
            ranked, true = torch.cat(self._found, 1).to(sizes.device)
            total -= ((ranked - true) * (ranked >= sizes.min())).sum()
        return max(0.0, float(total)) / len(sizes)
