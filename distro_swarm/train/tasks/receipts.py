"""What shows that a sample went through the backward pass: signs of the gradient at the model's input."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ...optim.transfers import upload
from ...protocol.work import BLANK, SAMPLE_BYTES

VALUES = 8 * SAMPLE_BYTES


@contextmanager
def picking(
    embedding: nn.Module, seed: bytes, lengths: Tensor, keep: Callable[[Tensor], None]
) -> Iterator[None]:
    """After a forward pass inside, the backward pass gives `keep` a row of values for each sample.

    Each value is from one place in the sample, so training on a part of it gets only that part right.
    """
    shares = torch.from_numpy(
        np.frombuffer(hashlib.shake_256(seed).digest(4 * VALUES), "<u2").astype(np.int64)
    )
    places = lengths[:, None] * shares[:VALUES] >> 16

    def pick(gradient: Tensor) -> None:
        at, channels = (
            upload(places, gradient.device),
            upload(gradient.shape[-1] * shares[VALUES:] >> 16, gradient.device),
        )
        sizes = torch.linalg.vector_norm(gradient, dim=2, dtype=torch.float32).gather(1, at)
        keep(gradient.flatten(1).gather(1, at * gradient.shape[-1] + channels) / sizes.clamp_min(1e-30))

    def watch(_: nn.Module, __: object, output: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            output = output if output.requires_grad else output.detach().requires_grad_().clone()
            output.register_hook(pick)
        return output

    with embedding.register_forward_hook(watch):
        yield


def rows_of(picks: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """By the sample's number, from each micro-batch's by its first."""
    return {first + at: row for first, rows in picks.items() for at, row in enumerate(rows.cpu())}


def receipt_of(rows: Mapping[int, Tensor], samples: int) -> bytes:
    return b"".join(
        np.packbits((rows[at] > 0).numpy()).tobytes() if at in rows else BLANK for at in range(samples)
    )


def agreement(row: Tensor, signs: bytes) -> float | None:
    """About the cosine of the two gradients: 1 if they are equal, and 0 ± 0.06 for a guess."""
    claimed = 2.0 * torch.from_numpy(np.unpackbits(np.frombuffer(signs, np.uint8))) - 1
    total = float(row.abs().sum())
    return float(row @ claimed) / total if 0 < total < 1e30 else None
