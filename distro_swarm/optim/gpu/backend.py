"""The functions of `plain`, with a few launches for a whole group and no wait for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import plain
from ..basis import SEGMENT
from ..groups import Segments
from ..plain import index
from ..transfers import upload
from . import compress_kernels as kernels
from . import launching
from .hashing import digests
from .launching import KINDS, sign_words
from .stepping import step

__all__ = ["digests", "index", "step"]  # from other modules


def _readable(talls: Sequence[Tensor]) -> tuple[Sequence[Tensor], bool]:
    """The matrices in a type and an order that the kernels read, and whether they are transposed."""
    talls = [tall if tall.dtype in KINDS else tall.float() for tall in talls]
    if all(tall.stride() == (1, len(tall)) and not tall.is_contiguous() for tall in talls):
        return talls, True
    return [tall.contiguous() for tall in talls], False


def _members(segments: Segments, *others: Sequence[Tensor]) -> Tensor:
    start, segment_bytes = launching.address(segments.momentum), SEGMENT * segments.momentum.itemsize
    rows = zip(segments.firsts, *others, strict=True)
    addresses = [[start + first * segment_bytes, *map(launching.address, rest)] for first, *rest in rows]
    return launching.table(addresses, segments.momentum.device)


def energies(talls: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    talls, is_transposed = _readable(talls)
    device, tile = talls[0].device, 2 * launching.TILE_SEGMENTS
    rows, columns = talls[0].shape[::-1] if is_transposed else talls[0].shape
    across, down = -(-columns // SEGMENT), -(-rows // tile)
    sums = [
        torch.empty(len(talls), *shape, dtype=torch.float32, device=device)
        for shape in ((across, rows), (down, columns))
    ]
    members = launching.table([[launching.address(tall)] for tall in talls], device)
    constants = {"ROWS": tile, "KIND": KINDS[talls[0].dtype]}
    launching.launch(kernels.energies, len(talls) * across * down, members, *sums, rows, columns, **constants)
    of_rows, of_columns = (partial.sum(1) for partial in sums)
    return (of_columns, of_rows) if is_transposed else (of_rows, of_columns)


def accumulate(
    segments: Segments, decay: float, talls: Sequence[Tensor], lines: Tensor, columns: Tensor, basis: int
) -> Tensor:
    (talls, is_transposed), region, device = _readable(talls), segments.regions[0], segments.momentum.device
    peaks = torch.empty(len(talls), region.segments, dtype=torch.float32, device=device)
    tiles, stride = launching.tiles(region.lines, region.width), region.lines if is_transposed else 0
    launching.launch(
        kernels.accumulate,
        len(talls) * tiles,
        *(_members(segments, talls), lines.contiguous(), columns.contiguous(), peaks, sign_words(device)),
        *(decay, basis, tiles, region.lines, region.width, stride, region.segments),
        SEGMENTS=launching.TILE_SEGMENTS,
        ALIGNED=launching.is_aligned(region.width),
        KIND=KINDS[segments.momentum.dtype],
        GRADIENT_KIND=KINDS[talls[0].dtype],
    )
    return peaks


def candidates(segments: Segments, peaks: Tensor, basis: int, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    device, most = peaks.device, max(counts)
    loud = peaks.topk(min(most, peaks.shape[1]), sorted=False).indices.contiguous()
    values = torch.empty(len(counts), loud.shape[1] * SEGMENT, dtype=torch.float32, device=device)
    launching.launch(
        kernels.coefficients,
        len(counts) * -(-loud.shape[1] // launching.TILE_SEGMENTS),
        *(_members(segments), loud, values, sign_words(device), basis, loud.shape[1]),
        SEGMENTS=launching.TILE_SEGMENTS,
        KIND=KINDS[segments.momentum.dtype],
    )
    sizes, chosen = values.abs().topk(most)
    starts, limits = upload(
        np.array([[[region.start] for region in segments.regions], np.c_[counts]]), device
    )
    positions = starts.add(loud.gather(1, chosen >> 6), alpha=SEGMENT) + (chosen & SEGMENT - 1)
    sizes *= torch.arange(most, device=device) < limits
    return (2 * positions + (values.gather(1, chosen) < 0)).view(-1), sizes.view(-1)


def strongest(entries: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    sizes, kept = sizes.topk(count, sorted=False)
    entries, order = entries[kept].sort()
    return entries, sizes[order]


def add_patterns(momentum: Tensor, entries: Tensor, basis: int, amount: float) -> None:
    device = momentum.device
    launching.launch(
        kernels.add_patterns,
        -(-len(entries) // launching.TILE_SEGMENTS),
        launching.table([[launching.address(momentum)]], device),
        *(upload(entries, device), sign_words(device), amount, basis, len(entries)),
        SEGMENTS=launching.TILE_SEGMENTS,
        KIND=KINDS[momentum.dtype],
    )


def look_ahead(segments: Segments, weights: Sequence[Tensor], outs: Sequence[Tensor], stride: Tensor) -> None:
    if not {weights[0].dtype, outs[0].dtype} <= KINDS.keys():
        plain.look_ahead(segments, weights, outs, stride)
        return
    region = segments.regions[0]
    tiles = launching.tiles(region.lines, region.width)
    launching.launch(
        kernels.look_ahead,
        len(weights) * tiles,
        *(_members(segments, weights, outs), stride, region.gain),
        *(tiles, region.lines, region.width, region.lines if region.transposed else 0),
        SEGMENTS=launching.TILE_SEGMENTS,
        ALIGNED=launching.is_aligned(region.width),
        KIND=KINDS[segments.momentum.dtype],
        WEIGHT_KIND=KINDS[weights[0].dtype],
        OUT_KIND=KINDS[outs[0].dtype],
    )
