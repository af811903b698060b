"""The exact step on a GPU. Payloads cross to it still coded, a window of positions at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .. import plain
from ..basis import SEGMENT
from ..coding import CHUNK_BITS, Integers
from ..steps import SMALLEST, Ballot, Move, in_pieces
from ..transfers import host_buffer, unless_out_of_memory, upload
from . import apply_kernels, launching
from .launching import sign_words

PIECE = 1 << 22  # weights; a window is made of whole pieces
WINDOW_BYTES = 1 << 27  # of device memory, however many ballots there are
_CHUNK_BYTES = CHUNK_BITS // 8 + 6 * 8  # its marks, and its row in the table


def step(moves: Sequence[Move], ballots: Sequence[Ballot]) -> None:
    if any(move.weights.dtype != torch.float32 for move in moves):
        plain.step(moves, ballots)
        return
    for window, fits in _windows(list(in_pieces(moves, PIECE)), ballots):
        with unless_out_of_memory():
            if fits:
                _step(window, ballots)
                continue
        plain.step(window, ballots)


def _windows(pieces: list[Move], ballots: Sequence[Ballot]) -> Iterator[tuple[list[Move], bool]]:
    """Neighbouring pieces, and whether they fit. One piece does not if many payloads crowd into it."""
    starts, ends = np.array([(move.start, move.end) for move in pieces]).T
    bytes_before, bytes_through = 4 * starts // SEGMENT, 4 * ends // SEGMENT
    for ballot in ballots:
        lows, highs = ballot.indexed.chunks(starts, ends)
        entry_bytes = 8 + ballot.indexed.code.low_bits // 8 + 1
        bytes_before += entry_bytes * ballot.indexed.before[lows] + _CHUNK_BYTES * lows
        bytes_through += entry_bytes * ballot.indexed.before[highs] + _CHUNK_BYTES * highs
    first = 0
    while first < len(pieces):
        end = int(bytes_through.searchsorted(bytes_before[first] + WINDOW_BYTES, "right"))
        yield pieces[first : max(end, first + 1)], end > first
        first = max(end, first + 1)


def _step(window: list[Move], ballots: Sequence[Ballot]) -> None:
    """If it runs out of memory, it has changed nothing."""
    device, start, end = window[0].weights.device, window[0].start, window[-1].end
    chunks, spans = _chunks(ballots, start, end)
    heads = torch.zeros((end - start) // SEGMENT, dtype=torch.int32, device=device)
    records = torch.empty(1 + int(chunks[:, 2].sum()), dtype=torch.int64, device=device)
    if len(chunks):
        spare = CHUNK_BITS // 8 + 16  # a kernel reads whole chunks and words
        staged = host_buffer(((sum(map(len, spans)) + spare) // 8,), torch.int64, device)
        np.concatenate(spans, out=staged.numpy().view(np.uint8)[: sum(map(len, spans))])
        arguments = staged.to(device, non_blocking=True), heads, records
        launching.launch(
            apply_kernels.decode,
            len(chunks),
            upload(chunks, device),
            *arguments,
            end - start,
            BITS=CHUNK_BITS,
        )
    kinds: dict[bool, list[list[int]]] = {}
    for move in window:
        kinds.setdefault(launching.is_aligned(move.region.width), []).append(_row(move, start))
    tables, signs = [launching.table(rows, device) for rows in kinds.values()], sign_words(device)
    for (aligned, rows), table in zip(kinds.items(), tables, strict=True):
        tiles = max(row[5] for row in rows)
        constants = {"SMALLEST": SMALLEST, "SEGMENTS": launching.TILE_SEGMENTS, "ALIGNED": aligned}
        launching.launch(
            apply_kernels.step, len(rows) * tiles, table, heads, records, signs, tiles, **constants
        )


def _chunks(ballots: Sequence[Ballot], start: int, end: int) -> tuple[Integers, list[np.ndarray]]:
    """The table that `decode` reads, and the parts of the payloads that it refers to, laid end to end."""
    tables, spans, laid = [np.empty((0, 6), np.int64)], [], 0
    for ballot in ballots:
        one = ballot.indexed
        (low,), (high,) = one.chunks(np.array([start]), np.array([end]))
        before, parts = one.before[low : high + 1], []
        for bits in (
            one.unary_start + CHUNK_BITS * np.arange(low, high + 1),
            one.code.unary_start(0) + (one.code.low_bits + 1) * before,
        ):
            spans.append(np.frombuffer(one.payload, np.uint8)[bits[0] >> 3 : (bits[-1] >> 3) + 1])
            parts.append(bits[:-1] - (bits[0] & -8) + 8 * laid)
            laid += len(spans[-1])
        counts = np.diff(before)
        same = np.full(len(counts), one.code.low_bits << 16 | ballot.weight << 8 | ballot.basis)
        tables.append(np.stack([*parts, counts, one.floors[low:high] - start, counts, same], 1)[counts > 0])
    table = np.concatenate(tables)
    table[:, 4] = 1 + table[:, 2].cumsum() - table[:, 2]  # record 0 ends a list
    return table, spans


def _row(move: Move, window_start: int) -> list[int]:
    region, first = move.region, move.lines.start
    return [
        launching.address(move.weights) + 4 * (first if region.transposed else first * region.width),
        len(move.lines),
        region.width,
        region.lines if region.transposed else 0,
        (move.start - window_start) // SEGMENT,
        launching.tiles(len(move.lines), region.width),
        *np.array([move.keep, move.scale], np.float32).view(np.int32).tolist(),
    ]
