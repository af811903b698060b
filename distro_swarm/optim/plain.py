"""The backend in plain PyTorch, for any device. The others must compute what it does.

Positions are decoded, divided and sorted on the host: Apple GPUs have got each of those wrong.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from . import xxh3
from .basis import SEGMENT, patterns
from .coding import Code, Indexed, Integers
from .groups import Segments
from .steps import SMALLEST, Ballot, Move, in_pieces
from .transfers import unless_out_of_memory, upload

BLOCK = 1 << 24  # elements in a temporary


def index(payloads: Sequence[tuple[Code, bytes]]) -> list[Indexed | None]:
    return [code.index(payload) for code, payload in payloads]


def energies(talls: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The sums of squares of each line and of each column, with a row for each matrix."""
    squares = torch.stack(list(talls)).float().square_()
    return squares.sum(2), squares.sum(1)


def accumulate(
    segments: Segments, decay: float, talls: Sequence[Tensor], lines: Tensor, columns: Tensor, basis: int
) -> Tensor:
    """Decays the momentum and adds the matrices, scaled by line and by column.

    Returns the largest coefficient's size in each segment. If it runs out of memory, it has changed nothing.
    """
    parts = segments.parts()
    summed = torch.stack(parts).float().mul_(decay)
    for own, tall, line_factors, column_factors in zip(summed, talls, lines, columns, strict=True):
        own.view(-1)[: tall.numel()].view(tall.shape).addcmul_(tall * column_factors, line_factors[:, None])
    rounded, transform = summed.to(segments.momentum.dtype), patterns(summed.device)[basis].T
    blocks = rounded.view(-1, SEGMENT).split(BLOCK // SEGMENT)
    peaks = torch.cat([(block.float() @ transform).abs_().amax(1) for block in blocks])
    torch._foreach_copy_(parts, rounded.unbind())
    return peaks.view(len(parts), -1)


def candidates(segments: Segments, peaks: Tensor, basis: int, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The entries and sizes of each region's `count` largest coefficients, among the segments with a peak.

    Their order is free, and entries of size 0 may be added.
    """
    entries, values = [], []
    for region, part, own, count in zip(segments.regions, segments.parts(), peaks, counts, strict=True):
        # The largest coefficients all lie in the segments with the largest peaks.
        loud = own.topk(min(count, len(own)), sorted=False).indices
        coefficients = (part[loud].float() @ patterns(part.device)[basis].T).view(-1)
        chosen = coefficients.abs().topk(count, sorted=False).indices
        values.append(coefficients[chosen])
        entries.append(
            2 * (region.start + loud[chosen >> 6] * SEGMENT + (chosen & SEGMENT - 1)) + (values[-1] < 0)
        )
    return torch.cat(entries), torch.cat(values).abs_()


def largest(sizes: NDArray[np.float32], count: int) -> Integers:
    """The indices of the `count` largest, in order of index."""
    if not 0 < count < len(sizes):
        return np.arange(min(count, len(sizes)))
    least = np.partition(sizes, -count)[-count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


def strongest(entries: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` entries of the largest size, sorted, with their sizes. They may come back on the host."""
    entries, sizes = entries.cpu(), sizes.cpu()
    kept = largest(sizes.numpy(), count)
    order = torch.from_numpy(kept[entries.numpy()[kept].argsort(kind="stable")])
    return entries[order], sizes[order]


def add_patterns(momentum: Tensor, entries: Tensor, basis: int, amount: float) -> None:
    """Adds ± amount × the patterns of sorted entries. If it runs out of memory, it has changed nothing."""
    on_host = entries.cpu().numpy()
    touched, places = np.unique(on_host // (2 * SEGMENT), return_inverse=True)
    sums = torch.zeros(len(touched), SEGMENT, dtype=torch.float32, device=momentum.device)
    _add_rows(sums, np.stack([places, basis * SEGMENT + (on_host >> 1) % SEGMENT, 1 - 2 * (on_host & 1)]))
    segments = upload(touched, momentum.device)
    momentum[segments] = sums.mul_(amount).add_(momentum[segments]).to(momentum.dtype)


def _add_rows(sums: Tensor, rows: Integers) -> None:
    """`rows` holds the segments, the rows of the pattern table, and their whole multiples."""
    segments, own, multiples = upload(rows.astype(np.int32), sums.device)
    table = patterns(sums.device).view(-1, SEGMENT)
    sums.index_add_(0, segments, table.index_select(0, own).mul_(multiples.float()[:, None]))


def look_ahead(segments: Segments, weights: Sequence[Tensor], outs: Sequence[Tensor], stride: Tensor) -> None:
    """out = weight − stride × gain × momentum. An `out` may be its weight."""
    for region, part, weight, out in zip(segments.regions, segments.parts(), weights, outs, strict=True):
        heading = part.view(-1)[: region.size].view(region.lines, region.width)
        heading = (heading.T if region.transposed else heading).view(region.shape)
        torch.addcmul(weight, heading, stride, value=-region.gain, out=out)


def step(moves: Sequence[Move], ballots: Sequence[Ballot]) -> None:
    """The arithmetic that `steps` defines. What the device has no memory for is done on the host."""
    waiting = deque(in_pieces(moves, BLOCK))
    with unless_out_of_memory():
        _step(waiting, ballots, moves[0].weights.device)
    step_on_host(waiting, ballots)


def step_on_host(moves: Sequence[Move], ballots: Sequence[Ballot]) -> None:
    _step(deque(in_pieces(moves, BLOCK)), ballots, torch.device("cpu"))


def _step(waiting: deque[Move], ballots: Sequence[Ballot], device: torch.device) -> None:
    """Takes each move off `waiting` once it is made."""
    while waiting:
        start = waiting[0].start
        end = max(waiting[0].end, min(start + BLOCK, waiting[-1].end))
        votes = torch.zeros((end - start) // SEGMENT, SEGMENT, dtype=torch.float32, device=device)
        for rows in _rows(ballots, start, end):
            _add_rows(votes, rows)
        while waiting and (move := waiting[0]).end <= end:
            weight = move.region.tall(move.weights)[move.lines.start : move.lines.stop]
            change = votes.view(-1)[move.start - start :][: weight.numel()].view(weight.shape)
            wide = weight.to(device, torch.promote_types(weight.dtype, torch.float32))
            # One rounding per call: a fused multiply-add would give other bits.
            kept = torch.where(wide.abs() >= SMALLEST, wide, 0.0).mul_(move.keep)
            weight.copy_(kept.sub_(change.mul_(move.scale)))
            waiting.popleft()


def _rows(ballots: Sequence[Ballot], start: int, end: int) -> Iterator[Integers]:
    """The ballots' votes on these positions, in batches whose size does not grow with the swarm."""
    held, count = [], 0
    for number, ballot in enumerate(ballots, 1):
        entries = ballot.indexed.entries(start, end)
        positions, signs = (entries >> 1) - start, 1 - 2 * (entries & 1)
        held.append(
            np.stack(
                [positions >> 6, ballot.basis * SEGMENT + (positions & SEGMENT - 1), signs * ballot.weight]
            )
        )
        count += len(entries)
        if count >= BLOCK // SEGMENT or number == len(ballots):
            rows, held, count = np.hstack(held), [], 0
            yield from np.hsplit(rows, range(BLOCK // SEGMENT, rows.shape[1], BLOCK // SEGMENT))


def digests(tensors: Sequence[Tensor]) -> list[str]:
    """Each one's XXH3-128. An Apple GPU shares the host's memory, so a copy is cheaper there."""
    return [_digest(one) if one.is_cuda and xxh3.can_split(one) else digest_on_host(one) for one in tensors]


def digest_on_host(tensor: Tensor) -> str:
    content = xxhash.xxh3_128()
    for block in tensor.detach().reshape(-1).split(BLOCK):
        content.update(_as_bytes(block.cpu().contiguous()).numpy().data)
    return content.hexdigest()


def _as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(
        torch.uint8
    )  # one element may have any stride


def _digest(tensor: Tensor) -> str:
    """Only the blocks' sums cross to the host: a sixteenth of the bytes."""
    from .kernels import scramble

    content, lanes = _as_bytes(tensor.detach()), xxh3.FIRST_LANES.copy()
    keys = upload(xxh3.STRIPE_KEYS.view(np.int64), tensor.device)
    whole = xxh3.scrambled_blocks(len(content)) * xxh3.BLOCK_BYTES
    for first in range(0, whole, 4 * BLOCK):
        words = content[first : min(first + 4 * BLOCK, whole)].view(torch.int64).view(-1, *keys.shape)
        keyed = words ^ keys
        products = (keyed >> 32).bitwise_and_(0xFFFFFFFF).mul_(keyed.bitwise_and_(0xFFFFFFFF))
        sums = products.sum(1) + words.sum(1).unflatten(1, (-1, 2)).flip(2).flatten(1)
        scramble(lanes, sums.cpu().numpy().view(np.uint64), xxh3.SCRAMBLE_KEY, xxh3.SCRAMBLE_PRIME)
    return xxh3.finish(lanes, content[-xxh3.BLOCK_BYTES :].cpu().numpy().tobytes(), len(content))
