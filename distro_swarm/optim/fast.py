"""The functions of `plain` on the CPU's compiled kernels, over as many threads as torch is given."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from . import kernels, plain
from .basis import MASKS, RUN, patterns
from .coding import Code
from .steps import Ballot, Move

CACHED_BLOCK = 1 << 14  # elements whose votes stay in the cache
JOB = 1 << 20  # elements worth handing to a thread

_PATTERNS = patterns(torch.device("cpu")).numpy()


def decode(code: Code, payload: bytes, device: torch.device) -> Tensor | None:
    if not (count := code.declared_count(payload)):
        return None
    body = payload[code.header_bytes :]
    words = np.frombuffer(body + bytes(8 + -len(body) % 8), "<u8").astype(np.uint64)
    entries = np.empty(count, np.int64)
    if kernels.decode(words, code.low_bits, entries) and entries[-1] >> 1 < code.universe:
        return torch.from_numpy(entries)
    return None


def largest(magnitudes: Tensor, count: int) -> Tensor:
    if not count:
        return torch.empty(0, dtype=torch.int64)
    values = magnitudes.numpy()
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - np.count_nonzero(chosen)]] = True
    return torch.from_numpy(np.flatnonzero(chosen))


def energies(tall: Tensor) -> tuple[Tensor, Tensor]:
    matrix, step = tall.detach().numpy(), _lines_per_job(tall)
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
    momentum: Tensor, decay: float, tall: Tensor, lines: Tensor, columns: Tensor, basis: int, count: int
) -> tuple[Tensor, Tensor]:
    flat, matrix, mask = momentum.view(-1).numpy(), tall.detach().contiguous().numpy(), MASKS[basis]
    peaks = np.empty(len(momentum), np.float32)
    step = _lines_per_job(tall)
    job_runs = step * tall.shape[1] // RUN

    def accumulate_job(job: int) -> None:
        own_lines, own_runs = slice(job * step, (job + 1) * step), slice(job * job_runs, (job + 1) * job_runs)
        own = momentum.numpy()[own_runs].reshape(-1)
        kernels.accumulate(
            own, decay, matrix[own_lines], lines.numpy()[own_lines], columns.numpy(), mask, peaks[own_runs]
        )

    _run([partial(accumulate_job, job) for job in range(-(-len(peaks) // job_runs))])
    runs = largest(torch.from_numpy(peaks), min(count, len(peaks))).numpy()
    least = float(peaks[runs].min()) if len(runs) == count else 0.0  # `count` coefficients reach this
    at, values = (
        np.empty(len(runs) * RUN, np.int64),
        np.empty(len(runs) * RUN, np.float32),
    )  # mostly untouched
    found = kernels.collect(flat, runs, mask, least, at, values)
    chosen = largest(torch.from_numpy(np.abs(values[:found])), count).numpy()
    return torch.from_numpy(at[chosen]), torch.from_numpy(values[chosen])


def add_patterns(runs: Tensor, entries: Tensor, basis: int, amount: float) -> None:
    kernels.add_patterns(runs.view(-1).numpy(), entries.numpy(), 0, _PATTERNS[basis], amount)


def step(moves: Sequence[Move], ballots: Sequence[Ballot]) -> None:
    if any(move.tall.dtype != torch.float32 for move in moves):
        plain.step(moves, ballots)
        return
    entries = np.concatenate([ballot.entries.numpy() for ballot in ballots])
    ends = np.cumsum([len(ballot.entries) for ballot in ballots])
    table = np.array(
        [(end - len(b.entries), end, b.basis, b.weight) for b, end in zip(ballots, ends, strict=True)]
    )
    jobs = []
    for slot, tall, keep, scale in moves:
        flat = (tall.T if slot.transposed else tall).detach().view(-1).numpy()
        blocks = np.array([(lines.start, lines.stop) for lines in slot.blocks(CACHED_BLOCK)])
        shape = (slot.start, slot.lines, slot.width, slot.transposed)
        for part in np.array_split(blocks, min(len(blocks), -(-slot.size // JOB))):
            jobs.append(partial(kernels.step, flat, shape, part, (keep, scale), entries, table, _PATTERNS))
    _run(jobs)
    for move in moves:
        torch.autograd.graph.increment_version(move.tall)  # autograd cannot see the kernel's writes


def _lines_per_job(tall: Tensor) -> int:
    return max(1, JOB // (RUN * tall.shape[1])) * RUN  # so that each job starts on a run


def _run(jobs: Sequence[Callable[[], None]]) -> None:
    """Numba's own thread pools are unsafe across forks or between threads, depending on the platform."""
    if (threads := min(torch.get_num_threads(), len(jobs))) == 1:
        for job in jobs:
            job()
        return
    with ThreadPoolExecutor(threads) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
