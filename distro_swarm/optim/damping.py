"""Shrinks a gradient's few steepest directions: a cheap part of whitening, which leaves its noise alone."""

import torch
from torch import Tensor

DIRECTIONS = 8
REMOVED_SHARE = 0.7  # taking them out whole trains worse


def damp(tall: Tensor, line_energy: Tensor) -> Tensor:
    """In place, for an fp32 matrix of norm about 1. Only the relative size of `line_energy` matters."""
    if count := min(DIRECTIONS, tall.shape[1] // 4):
        # One power iteration. The loudest lines are a good start, and need no random generator.
        guess = (tall @ tall[line_energy.topk(count).indices].T).T @ tall
        steepest = torch.linalg.qr(guess.T.cpu() if guess.is_mps else guess.T).Q.to(tall.device)
        tall.addmm_(tall @ steepest, steepest.T, alpha=-REMOVED_SHARE)
    return tall
