"""Numba kernels for the CPU. `fast` calls them; `plain` says what they must compute.

`step` is compiled without fast-math, so LLVM may neither reorder nor fuse its floating-point operations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from .basis import SEGMENT
from .coding import CHUNK_BITS, Integers
from .steps import SMALLEST

Floats = NDArray[np.float32]


def _compiled(function: Callable[..., Any], **options: object) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, **options)
    except RuntimeError:  # neither the install folder nor the user's cache can be written
        return numba.njit(function, nogil=True, **options)


def _emit_transform(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """LLVM does not find the shuffles of a Hadamard transform itself. Written so, it uses any CPU's SIMD."""
    floats, integers = (ir.VectorType(element, SEGMENT) for element in (ir.FloatType(), ir.IntType(32)))

    def pointer(argument: int, offset: Any = None) -> Any:
        data = context.make_array(signature.args[argument])(context, builder, arguments[argument]).data
        return builder.bitcast(data if offset is None else builder.gep(data, [offset]), floats.as_pointer())

    def partners(vector: Any, distance: int) -> Any:
        return builder.shuffle_vector(
            vector, vector, integers([place ^ distance for place in range(SEGMENT)])
        )

    distances = [1 << stage for stage in range(SEGMENT.bit_length() - 1)]
    x = builder.fmul(builder.load(pointer(0, arguments[1]), align=4), builder.load(pointer(2), align=4))
    for distance in distances:
        signs = floats([-1.0 if place & distance else 1.0 for place in range(SEGMENT)])
        x = builder.fadd(partners(x, distance), builder.fmul(x, signs))
    builder.store(x, pointer(3), align=4)
    peak = builder.and_(builder.bitcast(x, integers), integers([0x7FFFFFFF] * SEGMENT))  # orders as |x| does
    for distance in reversed(distances):
        other = partners(peak, distance)
        peak = builder.select(builder.icmp_signed(">", other, peak), other, peak)
    return builder.bitcast(builder.extract_element(peak, ir.IntType(32)(0)), ir.FloatType())


# transform(flat, offset, mask, out) writes one segment's coefficients and returns their largest magnitude.
_transform = intrinsic(
    lambda _, flat, offset, mask, out: (numba.float32(flat, numba.intp, mask, out), _emit_transform)
)


def _emit_word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)


# word(address) reads eight bytes. Payloads are read where they lie, since a copy would grow with the swarm.
_word = intrinsic(lambda _, address: (numba.uint64(numba.int64), _emit_word))
_ones = intrinsic(lambda _, word: (numba.int64(numba.uint64), lambda _, builder, __, x: builder.ctpop(x[0])))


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
    keep, width, scratch = np.float32(decay), len(columns), np.empty(SEGMENT, np.float32)
    done = 0
    for line in range(len(lines)):
        own, factor = momentum[line * width : (line + 1) * width], lines[line]
        for i in range(width):
            own[i] = keep * own[i] + factor * columns[i] * tall[line, i]
        while (done + 1) * SEGMENT <= (line + 1) * width:  # while the line is still in the cache
            peaks[done] = _transform(momentum, done * SEGMENT, mask, scratch)
            done += 1
    for i in range(tall.size, len(momentum)):
        momentum[i] *= keep
    for segment in range(done, len(peaks)):
        peaks[segment] = _transform(momentum, segment * SEGMENT, mask, scratch)


@_compiled
def collect(
    momentum: Floats, segments: Integers, mask: Floats, least: float, at: Integers, values: Floats
) -> int:
    """Writes out the coefficients of size `least` or more, placed within `segments`, and counts them."""
    scratch, threshold, found = np.empty(SEGMENT, np.float32), np.float32(least), 0
    for number, segment in enumerate(segments):
        _transform(momentum, segment * SEGMENT, mask, scratch)
        large = np.uint64(0)
        for i in range(SEGMENT):
            large |= np.uint64(abs(scratch[i]) >= threshold) << np.uint64(i)
        while large:
            place = np.int64(trailing_zeros(large))
            at[found], values[found] = number * SEGMENT + place, scratch[place]
            found += 1
            large &= large - np.uint64(1)
    return found


@_compiled
def _bits(address: int, size: int, bit: int) -> np.uint64:
    """From that bit of a payload of at least eight bytes: 57 bits or more, with zeros past its end."""
    byte = min(bit >> 3, size - 8)
    bits: np.uint64 = _word(address + byte) >> np.uint64(bit - 8 * byte)
    return bits


@_compiled
def index(
    payload: tuple[int, int, int, int],  # address, size, and the bits at which its two parts start
    low_bits: int,
    count: int,
    before: Integers,
    floors: Integers,
) -> tuple[int, int]:
    """Fills an index. Returns its chunks and the position after the last entry, or no chunks."""
    address, size, fields, unary = payload
    found, lows, last_mark, low_mask = 0, 0, 0, (1 << low_bits) - 1
    for chunk in range(len(before)):
        first = chunk * CHUNK_BITS
        before[chunk], floors[chunk] = found, (first - found << low_bits) + lows
        for bit in range(unary + first, min(unary + first + CHUNK_BITS, 8 * size), 32):
            marks = _bits(address, size, bit) & np.uint64(0xFFFFFFFF)
            if marks:
                found += _ones(marks)
                last_mark = bit - unary + 63 - int(np.int64(leading_zeros(marks)))
        if found > count:
            return 0, 0
        for entry in range(before[chunk], found):
            lows += int(np.int64(_bits(address, size, fields + entry * (low_bits + 1))) >> 1 & low_mask) + 1
    return (last_mark // CHUNK_BITS + 1) * (found == count), (last_mark + 1 - count << low_bits) + lows


@partial(_compiled, inline="always")  # a call would count references to its arrays
def _add_pattern(flat: Floats, position: int, patterns: Floats, amount: np.float32) -> None:
    """`patterns` is one basis: (coefficient, place)."""
    segment, pattern = np.uint64(position & -SEGMENT), np.uint64(position & SEGMENT - 1)
    for place in range(SEGMENT):
        flat[segment + np.uint64(place)] += amount * patterns[pattern, place]


@_compiled
def add_patterns(flat: Floats, entries: Integers, patterns: Floats, amount: float) -> None:
    for entry in entries:
        _add_pattern(flat, entry >> 1, patterns, np.float32(amount * (1 - 2 * (entry & 1))))


@_compiled
def add_patterns_bf16(flat: NDArray[np.uint16], entries: Integers, patterns: Floats, amount: float) -> None:
    wide = np.empty(SEGMENT, np.float32)
    bits = wide.view(np.uint32)
    for entry in entries:
        segment = flat[entry >> 1 & -SEGMENT :]
        for place in range(SEGMENT):
            bits[place] = np.uint32(segment[place]) << 16
        _add_pattern(wide, entry >> 1 & SEGMENT - 1, patterns, np.float32(amount * (1 - 2 * (entry & 1))))
        for place in range(SEGMENT):
            segment[place] = bits[place] + 0x7FFF + (bits[place] >> 16 & 1) >> 16  # to the nearest even


@_compiled
def _vote(votes: Floats, origin: int, limit: int, ballot: Integers, patterns: Floats) -> None:
    """Adds a ballot's entries from `origin` to `limit`, and leaves its cursor at the first one beyond."""
    address, unary, count, basis, weight, found, bit, floor, size, fields, low_bits = ballot
    own = patterns[basis]
    while found < count:
        zeros, marks = 0, _bits(address, size, unary + bit)
        while not marks:
            zeros += 56
            marks = _bits(address, size, unary + bit + zeros)
        zeros += int(np.int64(trailing_zeros(marks)))
        field = np.int64(_bits(address, size, fields + found * (low_bits + 1))) & (2 << low_bits) - 1
        position = floor + (zeros << low_bits) + (field >> 1)
        if position >= limit:
            break
        if position >= origin:
            _add_pattern(votes, position - origin, own, np.float32(weight * (1 - 2 * (field & 1))))
        found, bit, floor = found + 1, bit + zeros + 1, position + 1
    ballot[5], ballot[6], ballot[7] = found, bit, floor


@_compiled
def step(
    weights: Floats,  # the whole parameter, flat
    region: tuple[int, int, int, bool],  # start, lines, width, transposed
    own: tuple[int, int, int],  # the first line, the end, and how many at a time
    factors: tuple[float, float],  # keep, scale
    # Rows of address, unary start, count, basis and weight; a cursor's entry, bit and floor; and the code's
    # size, the bit at which its fields start, and its low bits.
    ballots: Integers,
    patterns: Floats,  # (basis, coefficient, place)
) -> None:
    start, lines, width, transposed = region
    keep, scale, smallest = np.float32(factors[0]), np.float32(factors[1]), np.float32(SMALLEST)
    votes, column = np.empty(own[2] * width + SEGMENT, np.float32), np.empty(own[2], np.float32)
    for first in range(own[0], own[1], own[2]):
        end = min(first + own[2], own[1])
        origin, limit = start + first * width, start + (end * width + SEGMENT - 1 & -SEGMENT)
        for i in range(limit - origin):
            votes[i] = 0
        for ballot in ballots:
            _vote(votes, origin, limit, ballot, patterns)
        for row in range(width if transposed else 1):
            if transposed:
                for i in range(end - first):
                    column[i] = votes[i * width + row]
                part, change = weights[row * lines + first : row * lines + end], column
            else:
                part, change = weights[first * width : end * width], votes
            for i in range(len(part)):
                part[i] = (part[i] if abs(part[i]) >= smallest else np.float32(0)) * keep - change[i] * scale


@_compiled
def scramble(
    lanes: NDArray[np.uint64], sums: NDArray[np.uint64], key: NDArray[np.uint64], prime: int
) -> None:
    """The sequential part of the checksum, over the sums of some blocks."""
    for block in range(len(sums)):
        for lane in range(len(lanes)):
            added = lanes[lane] + sums[block, lane]
            lanes[lane] = (added ^ added >> np.uint64(47) ^ key[lane]) * np.uint64(prime)
