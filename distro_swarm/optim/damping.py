"""Shrinks a gradient's few steepest directions: a cheap part of whitening, which leaves its noise alone."""

import torch
from torch import Tensor

DIRECTIONS = 8
REMOVED_SHARE = 0.7  # taking them out whole trains worse


def damp(talls: Tensor, line_energy: Tensor) -> Tensor:
    """In place, for a stack of fp32 matrices of norm about 1. Only the relative energies matter."""
    if count := min(DIRECTIONS, talls.shape[2] // 4):
        # One power iteration. The loudest lines are a good start, and need no random generator.
        loudest = line_energy.topk(count, sorted=False).indices[..., None].expand(-1, -1, talls.shape[2])
        guess = ((talls @ talls.gather(1, loudest).mT).mT @ talls).mT
        steepest = torch.linalg.qr(guess.cpu() if guess.is_mps else guess).Q.to(talls.device)
        talls.baddbmm_(talls @ steepest, steepest.mT, alpha=-REMOVED_SHARE)
    return talls
