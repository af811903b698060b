"""A checksum of the weights."""

import hashlib
from collections.abc import Mapping

from torch import Tensor


def checksum(weights: Mapping[str, Tensor]) -> bytes:
    hasher = hashlib.sha256()
    for name in sorted(weights):
        hasher.update(weights[name].detach().cpu().numpy().tobytes())
    return hasher.digest()
