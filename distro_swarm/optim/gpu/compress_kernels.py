"""Kernels for a peer's own update. Each takes a group, with a row of addresses for every member."""

import triton
import triton.language as tl

from .tiles import load, load_tall, rounded, signed, store, store_tall, tile_of, transform

# Sizes are not specialized: Triton would compile again for each that is 1 or a multiple of 16.


@triton.jit(do_not_specialize=["rows", "columns"])
def energies(
    members: tl.tensor,
    row_sums: tl.tensor,  # (member, tile across, row)
    column_sums: tl.tensor,  # (member, tile down, column)
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """Each tile's sums of squares. Atomic additions would give other bits each time."""
    program, across, down = tl.program_id(0).to(tl.int64), (columns + 63) // 64, (rows + ROWS - 1) // ROWS
    member, band, strip = program // (across * down), program // across % down, program % across
    row, column = band * ROWS + tl.arange(0, ROWS), strip * 64 + tl.arange(0, 64)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    values = load(tl.load(members + member), row[:, None] * columns + column[None, :], inside, KIND)
    tl.store(row_sums + (member * across + strip) * rows + row, tl.sum(values * values, 1), row < rows)
    sums = column_sums + (member * down + band) * columns
    tl.store(sums + column, tl.sum(values * values, 0), column < columns)


@triton.jit(do_not_specialize=["tiles", "lines", "width", "stride", "segments", "basis"])
def accumulate(
    members: tl.tensor,  # momentum, gradient
    line_factors: tl.tensor,
    column_factors: tl.tensor,
    peaks: tl.tensor,
    signs: tl.tensor,
    decay: tl.tensor,
    basis: tl.tensor,
    tiles: tl.tensor,
    lines: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    segments: tl.tensor,
    SEGMENTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    KIND: tl.constexpr,
    GRADIENT_KIND: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    member = program // tiles
    segment, exists, line, column = tile_of(program % tiles, lines, width, SEGMENTS, ALIGNED)
    momentum, places = tl.load(members + 2 * member), segment[:, None] * 64 + tl.arange(0, 64)[None, :]
    inside = line < lines
    factors = tl.load(line_factors + member * lines + line, inside, 0.0)
    factors *= tl.load(column_factors + member * width + column)
    grad = load_tall(tl.load(members + 2 * member + 1), line, column, width, stride, inside, GRADIENT_KIND)
    values = rounded(decay * load(momentum, places, exists[:, None], KIND) + factors * grad, KIND)
    store(momentum, places, values, exists[:, None], KIND)
    tl.store(
        peaks + member * segments + segment,
        tl.max(tl.abs(transform(values, signs, basis, SEGMENTS)), 1),
        exists,
    )


@triton.jit(do_not_specialize=["basis", "count"])
def coefficients(
    members: tl.tensor,
    chosen: tl.tensor,  # (member, count): segments
    out: tl.tensor,
    signs: tl.tensor,
    basis: tl.tensor,
    count: tl.tensor,
    SEGMENTS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (count + SEGMENTS - 1) // SEGMENTS
    member, own = program // tiles, program % tiles * SEGMENTS + tl.arange(0, SEGMENTS)
    exists, number, place = own < count, member * count + own, tl.arange(0, 64)[None, :]
    segment = tl.load(chosen + number, exists, 0)
    values = load(tl.load(members + member), segment[:, None] * 64 + place, exists[:, None], KIND)
    tl.store(out + number[:, None] * 64 + place, transform(values, signs, basis, SEGMENTS), exists[:, None])


@triton.jit(do_not_specialize=["basis", "count"])
def add_patterns(
    members: tl.tensor,
    entries: tl.tensor,
    signs: tl.tensor,
    amount: tl.tensor,
    basis: tl.tensor,
    count: tl.tensor,
    SEGMENTS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """A segment's first entry adds all of its entries, so that no two programs write to it."""
    number = tl.program_id(0) * SEGMENTS + tl.arange(0, SEGMENTS)
    entry = tl.load(entries + number, number < count, -1)
    segment = entry >> 7
    is_first = (number < count) & (
        tl.load(entries + number - 1, (number > 0) & (number < count), -1) >> 7 != segment
    )
    sums = tl.zeros((SEGMENTS, 64), tl.float32)
    is_left = is_first
    while tl.max(is_left.to(tl.int32), 0) > 0:
        words = tl.load(signs + basis * 64 + ((entry >> 1) & 63))
        sums += signed(words, tl.where(is_left, 1 - 2 * (entry & 1), 0).to(tl.float32))
        number += 1
        entry = tl.load(entries + number, is_left & (number < count), -1)
        is_left = is_left & (entry >> 7 == segment)
    momentum, places = tl.load(members), segment[:, None] * 64 + tl.arange(0, 64)[None, :]
    store(
        momentum,
        places,
        load(momentum, places, is_first[:, None], KIND) + amount * sums,
        is_first[:, None],
        KIND,
    )


@triton.jit(do_not_specialize=["tiles", "lines", "width", "stride"])
def look_ahead(
    members: tl.tensor,  # momentum, weights, out
    distance: tl.tensor,
    gain: tl.tensor,
    tiles: tl.tensor,
    lines: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    SEGMENTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    KIND: tl.constexpr,
    WEIGHT_KIND: tl.constexpr,
    OUT_KIND: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    member = members + 3 * (program // tiles)
    segment, exists, line, column = tile_of(program % tiles, lines, width, SEGMENTS, ALIGNED)
    heading = load(tl.load(member), segment[:, None] * 64 + tl.arange(0, 64)[None, :], exists[:, None], KIND)
    weights = load_tall(tl.load(member + 1), line, column, width, stride, line < lines, WEIGHT_KIND)
    moved = weights - gain * tl.load(distance) * heading
    store_tall(tl.load(member + 2), line, column, width, stride, moved, line < lines, OUT_KIND)
