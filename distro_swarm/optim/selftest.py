"""Known answers for a backend on a device. One wrong bit in a step would cut a replica off from the swarm."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from . import plain
from .basis import SEGMENT
from .coding import Integers
from .groups import Segments
from .interface import Backend
from .layout import Layout
from .recipe import Recipe
from .steps import Ballot, Move

# Widths that are and are not whole segments, both ways round.
SHAPES = {"tall": (130, 64), "wide": (128, 131), "narrow": (67, 5), "flat": (3, 50), "scalar": ()}
STEPPED = "a1dfbd95709e3c2fa4653fb23b88f38cf961c463276834289c4c665c734f3fdb"


def fault_of(backend: Backend, device: torch.device, *, applies_only: bool = False) -> str | None:
    """What the backend gets wrong, if anything."""
    layout = Layout(SHAPES, Recipe.pretraining(compression=100))
    weights = [_numbers(region.name, region.size).view(region.shape) for region in layout.regions]
    weights[-1].view(torch.int32)[0] = torch.from_numpy(_integers("tiny", 131) >> 4).int()  # to subnormal
    weights = [weight.to(device) for weight in weights]
    # A fused multiply-add would change about a quarter of these weights.
    keep, scale = float(np.float32(0.9997)), float(np.float32(0.0003))
    moves = [
        Move(region, one, range(region.lines), keep, scale)
        for region, one in zip(layout.regions, weights, strict=True)
    ]
    indexed = backend.index([(layout.code, _payload(layout, basis)) for basis in (0, 7, 128, 255)])
    backend.step(
        moves, [Ballot(one, weight) for one, weight in zip(indexed, (64, 1, 37, 64), strict=True) if one]
    )
    digests = list(map(plain.digest_on_host, weights))
    if hashlib.sha256("".join(digests).encode()).hexdigest() != STEPPED:
        return "a test step gave wrong weights"
    if backend.digests(weights) != digests:
        return "a test checksum was wrong"
    if not applies_only and _largest(backend, layout, device) != _largest(plain, layout, torch.device("cpu")):
        return "a test update was wrong"
    return None


def _integers(label: str, count: int) -> Integers:
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(4 * count), "<u4").astype(np.int64)


def _numbers(label: str, count: int) -> Tensor:
    return torch.from_numpy(((_integers(label, count) - 2**31) / 2**34).astype(np.float32))


def _payload(layout: Layout, basis: int) -> bytes:
    draws = _integers(str(basis), layout.code.count * 9 // 10)
    positions = np.unique(draws % layout.positions)
    return layout.code.encode(basis, torch.from_numpy(2 * positions + (draws[: len(positions)] >> 31)))


def _largest(backend: Backend, layout: Layout, device: torch.device) -> list[int]:
    """Small whole numbers, so that every order of summing gives the same coefficients, even in TF32."""
    region = layout.regions[-1]
    grad = region.tall(_numbers("gradient", region.size).mul_(4096).round_().view(region.shape).to(device))
    segments = Segments(
        [region], torch.zeros(region.segments, SEGMENT, dtype=torch.float32, device=device), [0]
    )
    lines, columns = (torch.ones(1, side, dtype=torch.float32, device=device) for side in grad.shape)
    found = backend.candidates(
        segments, backend.accumulate(segments, 1.0, [grad], lines, columns, 9), 9, [12]
    )
    return backend.strongest(*found, 8)[0].tolist()
