"""Activations and their gradients as they travel: 8 bits each, with a scale for every 64."""

import math
import struct
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...protocol.errors import FormatError

BLOCK = 64
PASS_TOKENS = 2_048  # at most, unless one sample is longer
FAR = 30  # times the usual size
REMEMBERED, LEAST_REMEMBERED = 33, 5
_HEADER = struct.Struct("<IIIf")  # samples, length, width and loss


class Carried(NamedTuple):
    values: Tensor  # (samples, length, width), in fp32
    tokens: Tensor  # (samples, length): the targets on the way forward
    loss: float  # summed; on the way back


def most_bytes(context: int, width: int) -> int:
    tokens = max(context, PASS_TOKENS)
    return _HEADER.size + 4 * tokens + -(-tokens * width // BLOCK) * (BLOCK + 4)


def encode(carried: Carried) -> bytes:
    values = carried.values.detach().float()
    blocks = F.pad(values.flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    levels = (blocks / scales.clamp_min(1e-37)).round_().nan_to_num_().to(torch.int8)
    parts = (carried.tokens.int(), scales, levels)
    return _HEADER.pack(*values.shape, carried.loss) + b"".join(
        part.cpu().numpy().tobytes() for part in parts
    )


def decode(body: bytes, context: int, width: int, device: torch.device) -> Carried:
    """Raises `FormatError`, also for values that are not finite."""
    samples, length, own_width, loss = _HEADER.unpack_from(body.ljust(_HEADER.size, b"\0"))
    count = samples * length
    blocks = -(-count * width // BLOCK)
    if own_width != width or length > context or not 0 < count <= max(context, PASS_TOKENS):
        raise FormatError("the activations are not of this model's shape")
    if len(body) != _HEADER.size + 4 * count + blocks * (BLOCK + 4):
        raise FormatError("the activations are cut short")
    tokens = np.frombuffer(body, "<i4", count, _HEADER.size).astype(np.int64)
    scales = np.frombuffer(body, "<f4", blocks, _HEADER.size + 4 * count).copy()
    if not (math.isfinite(loss) and (np.abs(scales) < 1e15).all()):
        raise FormatError("the activations are not finite")
    levels = torch.from_numpy(np.frombuffer(body, np.int8, offset=len(body) - blocks * BLOCK).copy())
    values = levels.to(device).view(-1, BLOCK) * torch.from_numpy(scales).to(device)[:, None]
    shaped = values.flatten()[: count * width].view(samples, length, width)
    return Carried(shaped, torch.from_numpy(tokens).view(samples, length), loss)


class Range:
    """Refuses what is far larger than most of what has come lately, since it would swamp the update."""

    def __init__(self) -> None:
        self._sizes: deque[float] = deque(maxlen=REMEMBERED)

    def check(self, values: Tensor) -> None:
        self._sizes.append(size := float(values.square().mean().sqrt()))
        if not math.isfinite(size) or (
            len(self._sizes) >= LEAST_REMEMBERED and size > FAR * median(self._sizes)
        ):
            raise FormatError("the activations are far out of range")
