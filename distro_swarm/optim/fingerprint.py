"""A checksum of the weights, quick enough to take every round."""

import hashlib
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

BLOCK = 1 << 24  # elements copied from a device at a time


def checksum(weights: Mapping[str, Tensor]) -> bytes:
    """32 bytes over every name, type, shape and bit.

    It detects a replica gone wrong. It does not resist forgery: weights from the network are checked by
    their blob's hash.
    """
    summary = hashlib.sha256()
    for name, weight in sorted(weights.items()):
        content = xxhash.xxh3_128()
        for block in weight.detach().reshape(-1).split(BLOCK):
            content.update(block.cpu().contiguous().view(torch.uint8).numpy().data)
        summary.update(f"{name!a} {weight.dtype} {tuple(weight.shape)} {content.hexdigest()}\n".encode())
    return summary.digest()
