"""XXH3-128 taken apart, so that a GPU can hash weights without sending them to the host.

The hash has eight 64-bit lanes. Each block of 1,024 bytes adds a sum to them that depends on that block
alone, and then they are scrambled. The last block, whole or not, is hashed another way: `finish` does that.
The constants are those of the XXH3 specification, with its default secret and no seed.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

BLOCK_BYTES, STRIPES, LANES = 1024, 16, 8
SCRAMBLE_PRIME = 0x9E3779B1

Words = NDArray[np.uint64]

_ALL_ONES = (1 << 64) - 1
_PRIME_1, _PRIME_2 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)


def _key(offset: int) -> Words:
    return np.frombuffer(_SECRET[offset : offset + 8 * LANES], "<u8").astype(np.uint64)


STRIPE_KEYS = np.stack([_key(8 * stripe) for stripe in range(STRIPES)])
SCRAMBLE_KEY = _key(128)
FIRST_LANES = np.array(
    [
        *(0xC2B2AE3D, _PRIME_1, _PRIME_2, 0x165667B19E3779F9),
        *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, SCRAMBLE_PRIME),
    ],
    np.uint64,
)
OTHER_LANE = [lane ^ 1 for lane in range(LANES)]


def can_split(tensor: Tensor) -> bool:
    """Whether its bytes can be read as aligned words."""
    return tensor.is_contiguous() and not tensor.nbytes % 4 and not tensor.data_ptr() % 8


def scrambled_blocks(size: int) -> int:
    return max(0, size - 1) // BLOCK_BYTES


def finish(lanes: Words, tail: bytes, size: int) -> str:
    """The digest of `size` bytes, from the lanes after their scrambled blocks, and their last 1,024."""
    if size <= BLOCK_BYTES:
        return xxhash.xxh3_128_hexdigest(tail[len(tail) - size :])
    rest = size - scrambled_blocks(size) * BLOCK_BYTES
    stripes = (rest - 1) // (8 * LANES)
    words = np.frombuffer(tail[-rest:][: 8 * LANES * stripes] + tail[-8 * LANES :], "<u8").reshape(-1, LANES)
    keyed = words ^ np.vstack([STRIPE_KEYS[:stripes], _key(121)])
    lanes = lanes + (words[:, OTHER_LANE] + (keyed & np.uint64(0xFFFFFFFF)) * (keyed >> np.uint64(32))).sum(0)
    return f"{_merged(lanes, 117, ~(size * _PRIME_2)):016x}{_merged(lanes, 11, size * _PRIME_1):016x}"


def _merged(lanes: Words, offset: int, total: int) -> int:
    for left, right in (lanes ^ _key(offset)).reshape(-1, 2).tolist():
        total += (left * right & _ALL_ONES) ^ left * right >> 64
    total &= _ALL_ONES
    total = (total ^ total >> 37) * 0x165667919E3779F9 & _ALL_ONES
    return total ^ total >> 32
