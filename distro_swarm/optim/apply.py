"""The shared half of the optimizer: a round's payloads become the same step everywhere."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .layout import Layout
from .transform import transform


class Contribution(NamedTuple):
    payload: bytes
    tokens: int
    staleness: int


@torch.no_grad()
def apply_round(
    layout: Layout, weights: Mapping[str, Tensor], contributions: Sequence[Contribution], rate: float
) -> None:
    valid = [(c, decoded) for c in contributions if (decoded := layout.code.decode(c.payload))]
    if not valid:
        return
    most = max(c.tokens for c, _ in valid)
    votes = np.zeros(layout.parameters)
    for c, (positions, signs) in valid:
        votes[positions] += signs * max(1, 255 * c.tokens // most)
    for slot in layout.slots:
        coefficients = torch.from_numpy(votes[slot.start : slot.start + slot.size])
        step = transform(coefficients.view(slot.rows, slot.columns), True).sign_().float() + 0.0
        weight = weights[slot.name]
        if slot.rows > 1:
            weight.mul_(1 - rate * layout.recipe.weight_decay)
        weight.sub_((step * rate).view(slot.shape).to(weight.device))
