"""Numba kernels for the CPU. `fast` calls them; `plain` says what they must compute.

`step` is compiled without fast-math, so LLVM may neither reorder nor fuse its floating-point operations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from .basis import RUN
from .steps import SMALLEST

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


def _compiled(function: Callable[..., Any], **options: object) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, **options)
    except RuntimeError:  # neither the install folder nor the user's cache can be written
        return numba.njit(function, nogil=True, **options)


def _emit_transform(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """LLVM does not find the shuffles of a Hadamard transform itself. Written so, it uses any CPU's SIMD."""
    floats, integers = (ir.VectorType(element, RUN) for element in (ir.FloatType(), ir.IntType(32)))

    def pointer(argument: int, offset: Any = None) -> Any:
        data = context.make_array(signature.args[argument])(context, builder, arguments[argument]).data
        return builder.bitcast(data if offset is None else builder.gep(data, [offset]), floats.as_pointer())

    def partners(vector: Any, distance: int) -> Any:
        return builder.shuffle_vector(vector, vector, integers([place ^ distance for place in range(RUN)]))

    distances = [1 << stage for stage in range(RUN.bit_length() - 1)]
    x = builder.fmul(builder.load(pointer(0, arguments[1]), align=4), builder.load(pointer(2), align=4))
    for distance in distances:
        signs = floats([-1.0 if place & distance else 1.0 for place in range(RUN)])
        x = builder.fadd(partners(x, distance), builder.fmul(x, signs))
    builder.store(x, pointer(3), align=4)
    peak = builder.and_(builder.bitcast(x, integers), integers([0x7FFFFFFF] * RUN))  # orders as |x| does
    for distance in reversed(distances):
        other = partners(peak, distance)
        peak = builder.select(builder.icmp_signed(">", other, peak), other, peak)
    return builder.bitcast(builder.extract_element(peak, ir.IntType(32)(0)), ir.FloatType())


# transform(flat, offset, mask, out) writes the coefficients of one run and returns their largest magnitude.
_transform = intrinsic(
    lambda _, flat, offset, mask, out: (numba.float32(flat, numba.intp, mask, out), _emit_transform)
)


@partial(_compiled, fastmath={"reassoc"})  # a peer's own sums may round as they like
def energies(tall: Floats, lines: Floats, columns: Floats) -> None:
    for line in range(len(lines)):
        total = np.float32(0)
        for i in range(len(columns)):
            square = tall[line, i] * tall[line, i]
            total += square
            columns[i] += square
        lines[line] = total


@_compiled
def accumulate(
    momentum: Floats, decay: float, tall: Floats, lines: Floats, columns: Floats, mask: Floats, peaks: Floats
) -> None:
    keep, width, scratch = np.float32(decay), len(columns), np.empty(RUN, np.float32)
    done = 0
    for line in range(len(lines)):
        own, factor = momentum[line * width : (line + 1) * width], lines[line]
        for i in range(width):
            own[i] = keep * own[i] + factor * columns[i] * tall[line, i]
        while (done + 1) * RUN <= (line + 1) * width:  # while the line is still in the cache
            peaks[done] = _transform(momentum, done * RUN, mask, scratch)
            done += 1
    for i in range(tall.size, len(momentum)):
        momentum[i] *= keep
    for run in range(done, len(peaks)):
        peaks[run] = _transform(momentum, run * RUN, mask, scratch)


@_compiled
def collect(
    momentum: Floats, runs: Integers, mask: Floats, least: float, at: Integers, values: Floats
) -> int:
    """Writes out these runs' coefficients of magnitude `least` or more, and returns how many."""
    scratch, threshold, found = np.empty(RUN, np.float32), np.float32(least), 0
    for run in runs:
        _transform(momentum, run * RUN, mask, scratch)
        large = np.uint64(0)
        for i in range(RUN):
            large |= np.uint64(abs(scratch[i]) >= threshold) << np.uint64(i)
        while large:
            place = np.int64(trailing_zeros(large))
            at[found], values[found] = run * RUN + place, scratch[place]
            found += 1
            large &= large - np.uint64(1)
    return found


@_compiled
def decode(words: NDArray[np.uint64], low_bits: int, entries: Integers) -> bool:
    """Fills `entries` from a payload's body, which is followed by a spare word of zeros."""
    width, count = low_bits + 1, len(entries)
    start = count * width
    found, lows = 0, np.int64(-1)
    for index in range(start >> 6, len(words)):
        marks = words[index]
        if index == start >> 6:
            marks = marks >> np.uint64(start & 63) << np.uint64(start & 63)
        while marks:
            if found == count:
                return False
            word, shift = found * width >> 6, np.uint64(found * width & 63)
            window = words[word] >> shift | words[word + 1] << np.uint64(1) << (np.uint64(63) - shift)
            field = np.int64(window) & (1 << width) - 1
            lows += (field >> 1) + 1
            high = 64 * index + np.int64(trailing_zeros(marks)) - start - found
            entries[found] = ((high << low_bits) + lows) << 1 | field & 1
            found += 1
            marks &= marks - np.uint64(1)
    return found == count


@_compiled
def add_patterns(flat: Floats, entries: Integers, origin: int, patterns: Floats, amount: float) -> None:
    """`flat` starts at position `origin`, and `patterns` is one basis: (coefficient, place)."""
    for entry in entries:
        position = (entry >> 1) - origin
        signed = np.float32(amount * (1 - 2 * (entry & 1)))
        run, pattern = np.uint64(position & -RUN), np.uint64(position & RUN - 1)
        for place in range(RUN):
            flat[run + np.uint64(place)] += signed * patterns[pattern, place]


@_compiled
def step(
    weights: Floats,  # the whole parameter, flat
    slot: tuple[int, int, int, bool],  # start, lines, width, transposed
    blocks: Integers,  # (block, 2): first line and end
    factors: tuple[float, float],  # keep, scale
    entries: Integers,  # of all ballots
    ballots: Integers,  # (ballot, 4): first entry, end, basis, weight
    patterns: Floats,  # (basis, coefficient, place)
) -> None:
    start, lines, width, transposed = slot
    keep, scale, smallest = np.float32(factors[0]), np.float32(factors[1]), np.float32(SMALLEST)
    votes = np.empty((blocks[0, 1] - blocks[0, 0]) * width + RUN, np.float32)
    column = np.empty(blocks[0, 1] - blocks[0, 0], np.float32)
    cursors = np.empty(len(ballots), np.int64)
    for b in range(len(ballots)):
        low, high = ballots[b, 0], ballots[b, 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (middle + 1, high) if entries[middle] >> 1 < start + blocks[0, 0] * width else (low, middle)
            )
        cursors[b] = low

    for block in range(len(blocks)):
        first, end = blocks[block, 0], blocks[block, 1]
        origin, limit = start + first * width, start + (end * width + RUN - 1 & -RUN)
        for i in range(len(votes)):
            votes[i] = 0
        for b in range(len(ballots)):
            stop = cursors[b]
            while stop < ballots[b, 1] and entries[stop] >> 1 < limit:
                stop += 1
            add_patterns(
                votes, entries[cursors[b] : stop], origin, patterns[ballots[b, 2]], 1.0 * ballots[b, 3]
            )
            cursors[b] = stop
        for row in range(width if transposed else 1):
            if transposed:
                for i in range(end - first):
                    column[i] = votes[i * width + row]
                own, change = weights[row * lines + first : row * lines + end], column
            else:
                own, change = weights[first * width : end * width], votes
            for i in range(len(own)):
                own[i] = (own[i] if abs(own[i]) >= smallest else np.float32(0)) * keep - change[i] * scale
