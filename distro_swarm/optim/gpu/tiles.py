"""What the kernels share: where a tile of segments lies in a matrix, 16-bit numbers, and the transform."""

import triton
import triton.language as tl


@triton.jit
def tile_of(
    tile: tl.tensor, lines: tl.tensor, width: tl.tensor, SEGMENTS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Its segments, which of them exist, and each place's line and column.

    If a line is whole segments, a tile takes one from each of several lines. It is then a rectangle, and
    as quick to read from a transposed matrix.
    """
    place = tl.arange(0, 64)[None, :]
    if ALIGNED:
        across = width // 64
        own = tile // across * SEGMENTS + tl.arange(0, SEGMENTS)
        segment = own * across + tile % across
        exists = own < lines
        line = own[:, None]
        column = tile % across * 64 + place
    else:
        segment = tile * SEGMENTS + tl.arange(0, SEGMENTS)
        position = segment[:, None] * 64 + place
        exists = segment * 64 // width < lines
        line = position // width
        column = position - line * width
    return segment, exists, line, column


@triton.jit
def load(address: tl.tensor, offsets: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """As fp32. bf16 is converted by hand, since older cards lack it."""
    if KIND == 0:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offsets, mask, 0.0)
    elif KIND == 1:
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + offsets, mask, 0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + offsets, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def rounded(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """To the nearest even bf16, if that is the kind, but still as fp32."""
    if KIND == 1:
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store(
    address: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, KIND: tl.constexpr
) -> None:
    if KIND == 0:
        tl.store(address.to(tl.pointer_type(tl.float32)) + offsets, values, mask)
    elif KIND == 1:
        bits = rounded(values, KIND).to(tl.int32, bitcast=True) >> 16
        tl.store(address.to(tl.pointer_type(tl.int16)) + offsets, bits.to(tl.int16), mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.float16)) + offsets, values.to(tl.float16), mask)


@triton.jit
def load_tall(
    address: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """`stride` lies between the columns of a transposed matrix, and is 0 for any other."""
    if stride == 0:
        values = load(address, line.to(tl.int64) * width + column, mask, KIND)
    else:
        values = load(address, column.to(tl.int64) * stride + line, mask, KIND)
    return values


@triton.jit
def store_tall(
    address: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    if stride == 0:
        store(address, line.to(tl.int64) * width + column, values, mask, KIND)
    else:
        store(address, column.to(tl.int64) * stride + line, values, mask, KIND)


@triton.jit
def signed(words: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    """A pattern is a word with a bit set for each −1. This gives each row's amount times its pattern."""
    is_negative = ((words[:, None] >> tl.arange(0, 64).to(tl.int64)[None, :]) & 1) != 0
    return tl.where(is_negative, -amounts[:, None], amounts[:, None])


@triton.jit
def transform(values: tl.tensor, signs: tl.tensor, basis: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    """Each row's coefficients, by sums and differences. A matrix product would be rounded to TF32."""
    mask = tl.load(signs + basis * 64)  # a basis's first pattern is its mask
    values = tl.where(((mask >> tl.arange(0, 64).to(tl.int64)[None, :]) & 1) != 0, -values, values)
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(values, (SEGMENTS, 32, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (SEGMENTS, 64))
    return values
