"""Kernels for the exact step, and for the checksum of its result."""

import triton
import triton.language as tl

from .tiles import load_tall, signed, store_tall, tile_of


@triton.jit
def _bits(words: tl.tensor, bit: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The 64 bits from that one on."""
    shift = (bit & 63).to(tl.uint64)
    low = tl.load(words + (bit >> 6), mask, 0).to(tl.uint64, bitcast=True)
    high = tl.load(words + (bit >> 6) + 1, mask, 0).to(tl.uint64, bitcast=True)
    return ((low >> shift) | (high << 1 << (63 - shift))).to(tl.int64, bitcast=True)


@triton.jit(do_not_specialize=["positions"])
def decode(
    chunks: tl.tensor,  # the bits of its marks and fields, entries, floor, first record, and its ballot
    words: tl.tensor,
    heads: tl.tensor,
    records: tl.tensor,
    positions: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Decodes one chunk of a payload, and puts each entry at the head of its segment's list.

    A record is the next record's number, a signed weight and a row of the pattern table, in 32, 16 and 16
    bits. The order of a list is left to chance, which the exact sum of its votes does not show.
    """
    chunk, place = chunks + 6 * tl.program_id(0), tl.arange(0, BITS)
    bit = tl.load(chunk) + place
    marks = ((tl.load(words + (bit >> 6)) >> (bit & 63)) & 1).to(tl.int32)
    number = tl.cumsum(marks, 0) - 1
    is_entry = (marks == 1) & (number < tl.load(chunk + 2))
    ballot = tl.load(chunk + 5)  # a byte each for the low bits, the weight and the basis
    width = (ballot >> 16) + 1
    field = _bits(words, tl.load(chunk + 1) + number * width, is_entry) & ((1 << width) - 1)
    lows = tl.cumsum(tl.where(is_entry, (field >> 1) + 1, 0), 0)
    position = tl.load(chunk + 3) + ((place - number).to(tl.int64) << (width - 1)) + lows - 1
    is_wanted = is_entry & (position >= 0) & (position < positions)
    record = tl.load(chunk + 4) + number
    following = tl.atomic_xchg(heads + (position >> 6), record.to(tl.int32), is_wanted, sem="relaxed")
    vote = (((1 - 2 * (field & 1)) * ((ballot >> 8) & 255)) & 0xFFFF) << 16
    row = (ballot & 255) * 64 + (position & 63)
    tl.store(records + record, (following.to(tl.int64) << 32) | vote | row, is_wanted)


@triton.jit(do_not_specialize=["tiles"])
def step(
    moves: tl.tensor,  # address, lines, width, stride, first segment, tiles, and the bits of keep and scale
    heads: tl.tensor,
    records: tl.tensor,
    signs: tl.tensor,
    tiles: tl.tensor,  # of the largest move
    SMALLEST: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    move, tile = moves + 8 * (tl.program_id(0) // tiles), tl.program_id(0) % tiles
    if tile < tl.load(move + 5):
        lines, width = tl.load(move + 1).to(tl.int32), tl.load(move + 2).to(tl.int32)
        segment, exists, line, column = tile_of(tile, lines, width, SEGMENTS, ALIGNED)
        address, stride = tl.load(move), tl.load(move + 3)
        weights = load_tall(address, line, column, width, stride, line < lines, 0)
        votes = tl.zeros((SEGMENTS, 64), tl.int32)
        number = tl.load(heads + tl.load(move + 4) + segment, exists, 0)
        while tl.max(number, 0) > 0:
            record = tl.load(records + number, number > 0, 0)
            votes += signed(tl.load(signs + (record & 0xFFFF)), record.to(tl.int32) >> 16)
            number = (record >> 32).to(tl.int32)
        keep = tl.load(move + 6).to(tl.int32).to(tl.float32, bitcast=True)
        scale = tl.load(move + 7).to(tl.int32).to(tl.float32, bitcast=True)
        kept = tl.where(tl.abs(weights) >= SMALLEST, weights, 0.0) * keep
        stepped = kept - votes.to(tl.float32) * scale
        store_tall(address, line, column, width, stride, stepped, line < lines, 0)


@triton.jit(do_not_specialize=["first", "span"])
def block_sums(
    tensors: tl.tensor,  # address, scrambled blocks, size in 4-byte words
    sums: tl.tensor,  # (tensor, span, lane)
    keys: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """What `span` blocks of each tensor, from the `first` on, add to XXH3's lanes."""
    tensor, own = tl.program_id(0) // (span // BLOCKS), tl.program_id(0) % (span // BLOCKS) * BLOCKS
    if first + own < tl.load(tensors + 3 * tensor + 1):
        block = (own + tl.arange(0, BLOCKS)).to(tl.int64)
        place = tl.arange(0, 16)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
        exists = (first + block < tl.load(tensors + 3 * tensor + 1))[:, None, None]
        start = (
            tl.load(tensors + 3 * tensor).to(tl.pointer_type(tl.int64)) + (first + block)[:, None, None] * 128
        )
        keyed = tl.load(start + place, exists, 0) ^ tl.load(keys + place)
        added = tl.load(start + (place ^ 1), exists, 0) + (keyed & 0xFFFFFFFF) * ((keyed >> 32) & 0xFFFFFFFF)
        tl.store(sums + (tensor * span + block)[:, None] * 8 + tl.arange(0, 8)[None, :], tl.sum(added, 1))


@triton.jit(do_not_specialize=["count", "first", "span"])
def scramble(
    tensors: tl.tensor,
    sums: tl.tensor,
    key: tl.tensor,
    lanes: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    PRIME: tl.constexpr,
    TENSORS: tl.constexpr,
) -> None:
    """Takes those sums into each tensor's lanes, one block after another."""
    tensor, lane = (tl.program_id(0) * TENSORS + tl.arange(0, TENSORS))[:, None], tl.arange(0, 8)[None, :]
    blocks = tl.minimum(tl.load(tensors + 3 * tensor + 1, tensor < count, 0) - first, span)
    state, secret = tl.load(lanes + tensor * 8 + lane, tensor < count, 0), tl.load(key + lane)
    own, done, most = sums + tensor * span * 8 + lane, tl.full((), 0, tl.int64), tl.max(blocks)
    while done < most:
        for block in tl.static_range(8):  # so that the next sums are on their way meanwhile
            exists = done + block < blocks
            added = state + tl.load(own + (done + block) * 8, exists, 0)
            state = tl.where(exists, (added ^ ((added >> 47) & 0x1FFFF) ^ secret) * PRIME, state)
        done += 8
    tl.store(lanes + tensor * 8 + lane, state, tensor < count)


@triton.jit
def tails(tensors: tl.tensor, out: tl.tensor) -> None:
    """Each tensor's last 1,024 bytes, after zeros if it has fewer."""
    tensor, place = tl.program_id(0), tl.arange(0, 256)
    word = tl.load(tensors + 3 * tensor + 2) - 256 + place
    words = tl.load(tl.load(tensors + 3 * tensor).to(tl.pointer_type(tl.int32)) + word, word >= 0, 0)
    tl.store(out + tensor * 256 + place, words)
