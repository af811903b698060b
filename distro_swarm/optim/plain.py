"""The heavy steps in plain PyTorch, for any device. `fast` has the same functions, compiled for the CPU."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .basis import RUN, patterns
from .coding import Code
from .layout import Slot
from .steps import SMALLEST, Ballot, Move

BLOCK = 1 << 24  # elements in a temporary


def decode(code: Code, payload: bytes, device: torch.device) -> Tensor | None:
    return code.decode(payload, device)


def largest(magnitudes: Tensor, count: int) -> Tensor:
    """The indices of the `count` largest, in order of index."""
    return magnitudes.topk(count, sorted=False).indices.sort().values


def energies(tall: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of squares of each line and of each column."""
    squares = tall.square()
    return squares.sum(1), squares.sum(0)


def accumulate(
    momentum: Tensor, decay: float, tall: Tensor, lines: Tensor, columns: Tensor, basis: int, count: int
) -> tuple[Tensor, Tensor]:
    """Decays momentum (runs, RUN) and adds `tall`, scaled by line and by column, to its start.

    Returns the positions, in order, and values of its `count` largest coefficients.
    """
    momentum.mul_(decay).view(-1)[: tall.numel()].view(tall.shape).addcmul_(tall * columns, lines[:, None])
    transform = patterns(momentum.device)[basis].T
    peaks = torch.cat([(block @ transform).abs_().amax(1) for block in momentum.split(BLOCK // RUN)])
    # The largest coefficients all lie in the runs with the largest peaks.
    runs = largest(peaks, min(count, len(peaks)))
    coefficients = (momentum[runs] @ transform).view(-1)
    chosen = largest(coefficients.abs(), count)
    return runs[chosen // RUN] * RUN + chosen % RUN, coefficients[chosen]


def add_patterns(runs: Tensor, entries: Tensor, basis: int | Tensor, amount: float | Tensor) -> None:
    """Adds ± amount × each entry's pattern to (runs, RUN)."""
    rows = basis * RUN + (entries >> 1) % RUN
    amounts = ((1 - 2 * (entries & 1)) * amount).float()
    table = patterns(runs.device).view(-1, RUN)
    for first in range(0, len(entries), BLOCK // RUN):
        part = slice(first, first + BLOCK // RUN)
        runs.index_add_(0, entries[part] // (2 * RUN), table[rows[part]].mul_(amounts[part, None]))


def step(moves: Sequence[Move], ballots: Sequence[Ballot]) -> None:
    """The arithmetic that `steps` defines. It waits for the device once, however many tensors there are."""
    keys = torch.cat([b.entries << 16 | b.basis << 8 | b.weight for b in ballots]).sort().values
    blocks = [(move, lines) for move in moves for lines in move.slot.blocks(BLOCK)]
    starts = [_first_entry(move.slot, lines) << 16 for move, lines in blocks]
    bounds = [*torch.searchsorted(keys, keys.new_tensor(starts)).tolist(), len(keys)]
    for (move, lines), (first, last) in zip(blocks, pairwise(bounds), strict=True):
        weight, own = move.tall[lines.start : lines.stop], keys[first:last]
        votes = torch.zeros(-(-weight.numel() // RUN), RUN, dtype=torch.float32, device=keys.device)
        add_patterns(votes, (own >> 16) - _first_entry(move.slot, lines), own >> 8 & 255, own & 255)
        change = votes.view(-1)[: weight.numel()].view(weight.shape).mul_(move.scale)
        wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
        # One rounding per call: a fused multiply-add would give other bits.
        weight.copy_(torch.where(wide.abs() >= SMALLEST, wide, 0.0).mul_(move.keep).sub_(change))


def _first_entry(slot: Slot, lines: range) -> int:
    return 2 * (slot.start + lines.start * slot.width)
