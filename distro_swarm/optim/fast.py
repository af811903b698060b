"""The backend on the CPU's compiled kernels, over as many threads as torch is given."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from . import kernels, plain
from .basis import MASKS, SEGMENT, patterns
from .coding import CHUNK_BITS, Code, Indexed, Integers
from .groups import Segments
from .plain import digests, largest, look_ahead, strongest
from .steps import Ballot, Move, in_pieces

__all__ = ["digests", "look_ahead", "strongest"]  # as they are in `plain`

CACHED_BLOCK = 1 << 14  # elements whose votes stay in the cache
JOB = 1 << 20  # elements worth handing to a thread
JOBS_AT_ONCE = 64  # each holds a cursor for every ballot
WORD_BYTES = 8  # the kernels read no less at a time

T = TypeVar("T")

_PATTERNS = patterns(torch.device("cpu")).numpy()


def index(payloads: Sequence[tuple[Code, bytes]]) -> list[Indexed | None]:
    return _run([partial(_index, code, payload) for code, payload in payloads])


def _index(code: Code, payload: bytes) -> Indexed | None:
    if not (count := code.declared_count(payload)) or code.size < WORD_BYTES:
        return code.index(payload)
    unary = code.unary_start(count)
    before, floors = np.empty((2, (8 * code.size - unary) // CHUNK_BITS + 2), np.int64)
    where = (_address(payload), code.size, code.unary_start(0), unary)
    chunks, end = kernels.index(where, code.low_bits, count, before, floors)
    is_valid = chunks and end <= code.universe
    return Indexed(code, payload, before[: chunks + 1], floors[: chunks + 1]) if is_valid else None


def _address(payload: bytes) -> int:
    return int(np.frombuffer(payload, np.uint8).ctypes.data)


def energies(talls: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    each = (_energies(tall) if tall.is_contiguous() else _energies(tall.T)[::-1] for tall in talls)
    lines, columns = map(torch.stack, zip(*each, strict=True))
    return lines, columns


def _energies(tall: Tensor) -> tuple[Tensor, Tensor]:
    matrix, step = tall.detach().float().contiguous().numpy(), _lines_per_job(tall)
    firsts = range(0, len(matrix), step)
    lines, columns = np.empty(len(matrix), np.float32), np.zeros((len(firsts), matrix.shape[1]), np.float32)
    _run(
        [
            partial(kernels.energies, matrix[i : i + step], lines[i : i + step], columns[i // step])
            for i in firsts
        ]
    )
    return torch.from_numpy(lines), torch.from_numpy(columns.sum(0))


def accumulate(
    segments: Segments, decay: float, talls: Sequence[Tensor], lines: Tensor, columns: Tensor, basis: int
) -> Tensor:
    parts, step = segments.parts(), _lines_per_job(talls[0])
    wide, peaks = [part.float() for part in parts], np.empty((len(parts), len(parts[0])), np.float32)
    job_segments, jobs = step * talls[0].shape[1] // SEGMENT, []
    for member, tall in enumerate(talls):
        matrix, factors = tall.detach().float().contiguous().numpy(), lines[member].numpy()
        for job in range(-(-len(matrix) // step)):
            own_lines, own_segments = (slice(job * size, (job + 1) * size) for size in (step, job_segments))
            momentum, scaled = wide[member].numpy()[own_segments].reshape(-1), factors[own_lines]
            arguments = (matrix[own_lines], scaled, columns[member].numpy(), MASKS[basis])
            jobs.append(partial(kernels.accumulate, momentum, decay, *arguments, peaks[member, own_segments]))
    _run(jobs)
    if segments.momentum.dtype != torch.float32:
        torch._foreach_copy_(parts, wide)
    return torch.from_numpy(peaks)


def candidates(segments: Segments, peaks: Tensor, basis: int, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    entries, sizes = [], []
    for region, part, own, count in zip(
        segments.regions, segments.parts(), peaks.numpy(), counts, strict=True
    ):
        loud = largest(own, count)
        least = float(own[loud].min()) if len(loud) == count else 0.0  # `count` coefficients reach this
        rows = loud
        if part.dtype != torch.float32:
            part, rows = part[torch.from_numpy(loud)].float(), np.arange(len(loud))
            least *= 0.95  # the peaks are from before the rounding to bf16
        at, values = (
            np.empty(len(loud) * SEGMENT, np.int64),
            np.empty(len(loud) * SEGMENT, np.float32),
        )  # mostly unused
        found = kernels.collect(part.view(-1).numpy(), rows, MASKS[basis], least, at, values)
        chosen = largest(np.abs(values[:found]), count)
        positions = region.start + loud[at[chosen] >> 6] * SEGMENT + (at[chosen] & SEGMENT - 1)
        entries.append(2 * positions + (values[chosen] < 0))
        sizes.append(np.abs(values[chosen]))
    return torch.from_numpy(np.concatenate(entries)), torch.from_numpy(np.concatenate(sizes))


def add_patterns(momentum: Tensor, entries: Tensor, basis: int, amount: float) -> None:
    flat, arguments = momentum.view(-1), (entries.cpu().numpy(), _PATTERNS[basis], amount)
    if flat.dtype == torch.bfloat16:
        kernels.add_patterns_bf16(flat.view(torch.uint16).numpy(), *arguments)
    else:
        kernels.add_patterns(flat.numpy(), *arguments)


def step(moves: Sequence[Move], ballots: Sequence[Ballot]) -> None:
    if ballots[0].indexed.code.size < WORD_BYTES or any(
        move.weights.dtype != torch.float32 for move in moves
    ):
        plain.step(moves, ballots)
        return
    pieces = list(in_pieces(moves, JOB))
    for first in range(0, len(pieces), JOBS_AT_ONCE):
        some = pieces[first : first + JOBS_AT_ONCE]
        starts, tables = (
            np.array([move.start for move in some]),
            np.empty((len(some), len(ballots), 11), np.int64),
        )
        for column, ballot in enumerate(ballots):
            one = ballot.indexed
            chunks = one.chunks(starts, starts)[0]
            fixed = _address(one.payload), one.unary_start, one.before[-1], ballot.basis, ballot.weight
            tables[:, column, :5] = fixed
            tables[:, column, 8:] = one.code.size, one.code.unary_start(0), one.code.low_bits
            tables[:, column, 5:8] = np.stack(
                [one.before[chunks], chunks * CHUNK_BITS, one.floors[chunks]], 1
            )
        _run([partial(_step, move, table) for move, table in zip(some, tables, strict=True)])


def _step(move: Move, ballots: Integers) -> None:
    region = move.region
    kernels.step(
        move.weights.detach().view(-1).numpy(),
        (region.start, region.lines, region.width, region.transposed),
        (move.lines.start, move.lines.stop, max(1, CACHED_BLOCK // (SEGMENT * region.width)) * SEGMENT),
        (move.keep, move.scale),
        ballots,
        _PATTERNS,
    )


def _lines_per_job(tall: Tensor) -> int:
    return max(1, JOB // (SEGMENT * tall.shape[1])) * SEGMENT  # so that each job starts on a segment


def _run(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Numba's own thread pools are unsafe across forks or between threads, depending on the platform."""
    if (threads := min(torch.get_num_threads(), len(jobs))) <= 1:
        return [job() for job in jobs]
    with ThreadPoolExecutor(threads) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]
