"""XXH3 of many tensors on a GPU. About a kilobyte of each crosses to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import plain, xxh3
from ..transfers import upload
from . import apply_kernels, launching

SUMS_AT_ONCE = 1 << 20  # blocks; 64 bytes each


def digests(tensors: Sequence[Tensor]) -> list[str]:
    # With the largest first, the tensors that still have blocks left are always the first few.
    order = sorted(
        (i for i, one in enumerate(tensors) if xxh3.can_split(one)), key=lambda i: -tensors[i].nbytes
    )
    found = dict(zip(order, _digests([tensors[i] for i in order]), strict=True)) if order else {}
    return [found.get(i) or plain.digest_on_host(tensor) for i, tensor in enumerate(tensors)]


def _digests(tensors: list[Tensor]) -> list[str]:
    device, blocks = tensors[0].device, [xxh3.scrambled_blocks(tensor.nbytes) for tensor in tensors]
    rows = [
        (launching.address(one), count, one.nbytes // 4) for one, count in zip(tensors, blocks, strict=True)
    ]
    table = launching.table(rows, device)
    lanes = upload(np.tile(xxh3.FIRST_LANES.view(np.int64), (len(tensors), 1)), device)
    keys, key = (upload(words.view(np.int64), device) for words in (xxh3.STRIPE_KEYS, xxh3.SCRAMBLE_KEY))
    tile, together, first = launching.TILE_SEGMENTS // 4, launching.TILE_SEGMENTS // 8, 0
    while count := sum(own > first for own in blocks):
        span = -(-min(SUMS_AT_ONCE // count + 1, blocks[0] - first) // tile) * tile
        sums = torch.empty(count, span, xxh3.LANES, dtype=torch.int64, device=device)
        launching.launch(
            apply_kernels.block_sums, count * span // tile, table, sums, keys, first, span, BLOCKS=tile
        )
        launching.launch(
            apply_kernels.scramble,
            -(-count // together),
            *(table, sums, key, lanes, count, first, span),
            PRIME=xxh3.SCRAMBLE_PRIME,
            TENSORS=together,
            num_warps=1,
        )
        first += span
        del sums
    tails = torch.empty(len(tensors), xxh3.BLOCK_BYTES // 4, dtype=torch.int32, device=device)
    launching.launch(apply_kernels.tails, len(tensors), table, tails)
    results = torch.cat([lanes, tails.view(torch.int64)], 1).cpu().numpy().view(np.uint64)
    return [
        xxh3.finish(row[: xxh3.LANES], row[xxh3.LANES :].tobytes(), tensor.nbytes)
        for row, tensor in zip(results, tensors, strict=True)
    ]
