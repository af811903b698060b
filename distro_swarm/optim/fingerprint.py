"""A checksum of the weights, quick enough to take every round."""

import hashlib
from collections.abc import Mapping

from torch import Tensor

from .backend import backend_for
from .plain import digest_on_host
from .transfers import unless_out_of_memory


def checksum(weights: Mapping[str, Tensor]) -> bytes:
    """32 bytes over every name, type, shape and bit. Weights on a GPU are hashed there.

    It detects a replica gone wrong. It does not resist forgery: weights from the network are checked by
    their blob's hash.
    """
    digests: dict[str, str] = {}
    for device in {weight.device for weight in weights.values()}:
        there = {name: weight for name, weight in weights.items() if weight.device == device}
        with unless_out_of_memory():
            digests.update(zip(there, backend_for(device).digests(list(there.values())), strict=True))
    summary = hashlib.sha256()
    for name, weight in sorted(weights.items()):
        digest = digests.get(name) or digest_on_host(weight)
        summary.update(f"{name!a} {weight.dtype} {tuple(weight.shape)} {digest}\n".encode())
    return summary.digest()
